"""A seccomp filter that the job survives unguarded does not stop it under forkguard."""

import json
import re
import subprocess

import pytest
from support import FORKGUARD, JOBS, PYTHON, place, python, wait_until, where

# What the shim may call without asking: see csrc/base/seccomp.h.
# The last line has those that glibc makes for the watchdog's thread.
PLAIN_CALLS = """
    openat close pread64 write fstat newfstatat readlinkat getdents64 faccessat fcntl ioctl dup3
    ppoll mkdirat unlinkat getcwd mmap munmap mprotect prlimit64 clock_gettime nanosleep futex
    sched_yield rt_sigaction rt_sigprocmask rt_sigpending rt_sigtimedwait rt_sigreturn tgkill
    getpid gettid getppid getuid geteuid getgid getegid getgroups uname clone wait4 exit_group
    exit madvise set_robust_list rseq
"""

JOB = f"""
    import subprocess
    sys.path.insert(0, {str(JOBS)!r})
    import seccomp_filter
    if sys.argv[2:]:
        seccomp_filter.forbid(*sys.argv[2:])
    reap(os.fork())  # blame
    ctypes.CDLL("libutil.so.1")
    open("ready", "w").close()
    while not os.path.exists(sys.argv[1]): pass  # computes
    print("finished")
"""


@pytest.fixture(scope="module")
def call_numbers():
    command = ["cc", "-dM", "-E", "-include", "sys/syscall.h", "-x", "c", "/dev/null"]
    macros = subprocess.check_output(command, text=True)
    return dict(re.findall(r"#define __NR(?:3264)?_(\w+) (\d+)", macros))


@pytest.fixture
def all_but(sandbox, call_numbers):
    """Return the numbers of all calls but the plain ones, and those of the unguarded command."""

    sandbox.environment["PYTHONDONTWRITEBYTECODE"] = "1"  # Only a first run would write it.

    def numbers(*command, also=""):
        assert sandbox.run("strace", "-f", "-o", "trace", *command).returncode == 0
        trace = (sandbox.directory / "trace").read_text()
        (sandbox.directory / "ready").unlink(missing_ok=True)
        allowed = {*re.findall(r"^\d+ +(\w+)\(", trace, re.M), *PLAIN_CALLS.split(), *also.split()}
        return ",".join(number for name, number in call_numbers.items() if name not in allowed)

    return numbers


def filtered(action, numbers):
    return [PYTHON, JOBS / "seccomp_filter.py", action, numbers]


@pytest.mark.parametrize("option", ["--mode=log", "--mode=fix", "--stall-after=600"])
@pytest.mark.parametrize("is_inherited", [True, False])
@pytest.mark.pythons
@pytest.mark.strace
def test_filter_that_kills_for_every_other_call(sandbox, all_but, option, is_inherited):
    """With no clone3, the job has to do without the watchdog."""
    command = [python("3.12"), sandbox.script(JOB), "ready"]
    numbers = all_but(*command)
    command = (
        [*filtered("kill", numbers), *command] if is_inherited else [*command, "kill", numbers]
    )
    assert sandbox.run(*command).stdout == "finished\n"
    result = sandbox.run(*sandbox.guarded_with(option), *command)
    assert (result.returncode, result.stdout) == (0, "finished\n")
    assert place(sandbox.directory / "job.py") in map(where, sandbox.records("fork"))
    assert not list(sandbox.directory.glob("core*"))


@pytest.mark.parametrize("action", ["kill", "kill-thread", "trap"])
@pytest.mark.parametrize("is_inherited", [True, False])
@pytest.mark.strace
def test_watchdog_dumps_a_computing_job_under_a_strict_filter(
    sandbox, all_but, action, is_inherited
):
    job = sandbox.script(JOB)
    numbers = all_but(PYTHON, job, "ready", also="clone3")
    command = [PYTHON, job, "go"]
    command = (
        [*filtered(action, numbers), *command] if is_inherited else [*command, action, numbers]
    )
    process = sandbox.start(*sandbox.guarded_with("--watch"), *command)
    wait_until(lambda: (sandbox.directory / "ready").exists() or process.poll() is not None)
    result = sandbox.run(FORKGUARD, "stacks", "--format", "json", sandbox.out)
    assert place(job, "computes") in map(where, json.loads(result.stdout)["stacks"])
    assert sandbox.records("dump")
    (sandbox.directory / "go").touch()
    assert process.communicate(timeout=60) == ("finished\n", "")


def test_filter_of_a_container_leaves_the_watchdog_its_own_descriptors(sandbox, call_numbers):
    job = sandbox.script("""
        import time
        (watchdog,) = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        while "1" in os.listdir(f"/proc/self/task/{watchdog}/fd"): time.sleep(0.02)
        print("private")
    """)
    container = filtered("errno", call_numbers["unshare"])
    result = sandbox.run(*sandbox.guarded_with("--watch"), *container, PYTHON, job, timeout=30)
    assert result.stdout == "private\n"


@pytest.mark.parametrize("mode", ["spawn", "fix"])
@pytest.mark.pythons
def test_cures_need_no_call_that_the_job_does_not(sandbox, efa, call_numbers, mode):
    numbers = ",".join(
        call_numbers[name] for name in ("process_vm_readv", "close_range", "mknodat")
    )
    job = sandbox.script("import subprocess\nstart_fabric()\nsubprocess.run(['echo', 'ran'])")
    result = sandbox.guard(*filtered("kill", numbers), python("3.8"), job, mode=mode, stack=efa)
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert sandbox.finding()["verdict"] == "will-abort"
