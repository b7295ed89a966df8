"""Prints what each argument of subprocess, and each of its errors, really does."""

import asyncio
import ctypes.util
import multiprocessing
import os
import signal
import subprocess
import sys

STATUS = ["grep", "-E", "^(Umask|Uid|Gid|Groups|SigBlk|SigIgn):", "/proc/self/status"]
LEADS = ["sh", "-c", "set -- $(cat /proc/$$/stat); echo $(($1 == $5)) $(($1 == $6))"]
DESCRIPTORS = ["ls", "/proc/self/fd"]


def show(name, command, **options):
    try:
        done = subprocess.run(command, **{"capture_output": True, **options})
        print(name, done.returncode, done.stdout, done.stderr)
    except (OSError, ValueError, TypeError) as error:
        print(name, repr(error), getattr(error, "filename", None))


async def from_asyncio():
    child = await asyncio.create_subprocess_shell("echo async", stdout=subprocess.PIPE)
    print(await child.communicate())


def main():
    providers = ctypes.byref(ctypes.c_void_p())
    ctypes.CDLL("libfabric.so.1").fi_getinfo(
        0x10005, None, None, ctypes.c_uint64(0), None, providers
    )
    subprocess._USE_VFORK = False
    os.dup2(0, 40, inheritable=False)
    os.dup2(0, 41, inheritable=True)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    os.putenv("ONLY_IN_C", "yes")

    show("cwd", ["pwd"], cwd="/usr")
    show("env", ["/usr/bin/env"], env={"A": "é", b"B": b"\xff"})
    show("inherited env", "echo $ONLY_IN_C", shell=True)
    show("executable", ["name", "-c", "echo $0"], executable="sh")
    show("input", ["cat"], input=b"text")
    show("merged", "echo e >&2", shell=True, capture_output=False, stdout=-1, stderr=-2)
    show("pass_fds", DESCRIPTORS, pass_fds=[40])
    show("close_fds", DESCRIPTORS, close_fds=False, cwd="/")
    show("session", LEADS, start_new_session=True)
    show("no session", LEADS)
    show("signals", STATUS)
    show("signals kept", STATUS, restore_signals=False)
    show("umask", STATUS, umask=0o27)
    # With no LD_PRELOAD: another user may be unable to read the shim, and the loader would say so.
    show("identity", STATUS, user=65534, group=65534, extra_groups=[5, 6], env={"PATH": "/bin"})
    show("group", LEADS, process_group=0)
    show("killed", "kill -9 $$", shell=True)
    show("no program", ["no-such-program"])
    show("no directory", ["pwd"], cwd="/no/such")
    show("no permission", ["/etc/passwd"])
    show("closed directory", ["/root/x"], user=65534)
    show("bad descriptor", ["true"], pass_fds=[99])
    show("null byte", ["a\0b"])
    show("too long", ["true", "x" * 200_000])
    print(
        "dumpable", ctypes.CDLL(None).prctl(3), os.getuid(), sorted(signal.pthread_sigmask(0, []))
    )

    print(os.popen("echo popen").read(), ctypes.util.find_library("m"))
    asyncio.run(from_asyncio())
    for method in ("spawn", "forkserver"):
        worker = multiprocessing.get_context(method).Process(target=sys.exit, args=[5])
        worker.start()
        worker.join()
        print(method, worker.exitcode)


if __name__ == "__main__":
    main()
