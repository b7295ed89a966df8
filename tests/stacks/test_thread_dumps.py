"""The shim's dump of every thread of a process: its own, or another on the same host."""

import json
import os
import signal
import textwrap

import pytest
from support import PACKAGE, PYTHON, line_of, python, where
from support.pythons import PYTHON_VERSIONS, each_python

PRELUDE = f"""\
import ctypes, json, os, signal, subprocess, sys, threading, time
shim = ctypes.CDLL({str(PACKAGE / "libforkguard.so")!r})
def dump(pid=0):
    text = ctypes.create_string_buffer(96 * 1024)
    size = shim.forkguard_dump_threads(pid, text, ctypes.c_size_t(len(text)))
    return json.loads(text.value) if size else None
def dump_when(is_ready, pid=0):
    deadline = time.monotonic() + 90
    while True:
        dumped = dump(pid)
        if is_ready(dumped):
            return dumped
        if time.monotonic() > deadline:
            print(dumped, flush=True)
            os.killpg(0, signal.SIGKILL)
        time.sleep(0.01)
def kinds(dumped):
    return [t["wait"]["kind"] for t in dumped["threads"] if t["wait"] for _ in range(t["count"])]
def names(thread):
    return [frame["symbol"] for frame in thread["native_stack"]]
def start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
def finish(result):
    print(json.dumps(result), flush=True)
    os._exit(0)
"""


def write(sandbox, body, name="job.py"):
    return sandbox.write(name, PRELUDE + textwrap.dedent(body))


def result_of(sandbox, body, *words, interpreter=PYTHON):
    result = sandbox.guard(interpreter, write(sandbox, body), *words, timeout=600)
    assert result.returncode == 0
    return json.loads(result.stdout)


def dump_from_outside(sandbox, pid, condition="True"):
    """As `forkguard stacks` does: from an unguarded process that loads the shim."""
    script = write(sandbox, f"finish(dump_when(lambda p: {condition}, {pid}))", "look.py")
    return json.loads(sandbox.run(PYTHON, script).stdout)


def symbols(thread):
    return [frame["symbol"] for frame in thread["native_stack"]]


@pytest.fixture
def library(build):
    return build("portrayed.c", "libportrayed.so", "-O2", "-shared", "-fPIC", "-pthread")


@each_python(PYTHON_VERSIONS)
def test_a_process_and_its_forked_and_spawned_children_show_their_lines(sandbox, version):
    body = """
        lock = threading.Lock()
        lock.acquire()
        def inherit():
            lock.acquire()  # inherited
        def nap():
            time.sleep(500)  # napping
        def reap(child):
            os.waitpid(child, 0)  # reaping
        if sys.argv[1:]:
            start(nap)
            os.read(0, 1)  # reading
            os._exit(0)
        forked = os.fork()
        if forked == 0:
            inherit()
        spawned = subprocess.Popen([sys.executable, __file__, "child"], stdin=subprocess.PIPE)
        start(reap, forked)
        for _ in range(3):
            start(nap)
        dumped = [
            dump_when(lambda p: kinds(p) == ["child", "sleep", "sleep", "sleep"]),
            dump_when(lambda p: kinds(p) == ["lock"], forked),
            dump_when(lambda p: kinds(p) == ["read", "sleep"], spawned.pid),
        ]
        os.kill(forked, signal.SIGKILL)
        finish(dumped)
    """
    own, forked, spawned = result_of(sandbox, body, interpreter=python(version))
    job = sandbox.directory / "job.py"
    _, reaper, nappers = own["threads"]
    for thread, marker in [
        (reaper, "# reaping"),
        (nappers, "# napping"),
        (forked["threads"][0], "# inherited"),
        (spawned["threads"][0], "# reading"),
        (spawned["threads"][1], "# napping"),
    ]:
        assert where(thread) == (str(job), line_of(job, marker))
        assert f"{thread['source']}  {marker}" in job.read_text()
        assert len(thread["native_stack"]) > 5
    assert reaper["wait"] == {"kind": "child", "pid": forked["pid"], "timeout_ms": None}
    assert nappers["count"] == 3
    assert 400_000 < nappers["wait"]["timeout_ms"] <= 500_001
    assert [f["function"] for f in forked["threads"][0]["python_stack"]] == ["inherit", "<module>"]
    assert "__libc_start_main" in symbols(forked["threads"][0])
    assert (forked["forked"], spawned["forked"]) == (True, False)
    assert forked["parent_pid"] == own["pid"] == own["threads"][0]["id"]


def test_each_kind_of_wait_is_recognised(sandbox):
    body = """
        import multiprocessing, select
        empty, full, lock = os.pipe()[0], os.pipe()[1], threading.Lock()
        lock.acquire()
        waits = {
            "read": start(os.read, empty, 1),
            "write": start(os.write, full, bytes(1 << 22)),
            "poll": start(select.select, [empty], [], [], 500),
            "sleep": start(select.select, [], [], [], 500),
            "lock": start(lock.acquire, True, 500),
            "shared-lock": start(multiprocessing.get_context("fork").Semaphore(0).acquire),
            "other": start(signal.pause),
        }
        dumped = dump_when(lambda p: sorted(kinds(p)) == sorted(waits))
        by_id = {thread["id"]: thread["wait"] for thread in dumped["threads"]}
        finish({kind: by_id[thread.native_id] for kind, thread in waits.items()})
    """
    for kind, wait in result_of(sandbox, body).items():
        assert wait["kind"] == kind
        if kind in ("poll", "sleep", "lock"):
            assert 400_000 < wait["timeout_ms"] <= 500_001
        else:
            assert wait["timeout_ms"] is None


def test_a_thread_that_spins_in_c_with_the_gil_is_sampled(sandbox, library):
    body = """
        # A native thread takes the dump, since no Python thread can get the GIL.
        native = ctypes.PyDLL(sys.argv[1])
        native.report_spin(shim.forkguard_dump_threads)
        native.spin()  # blame
    """
    main = result_of(sandbox, body, library)["threads"][0]
    assert main["source"] == "native.spin()"
    assert (main["state"], main["wait"]) == ("R", None)
    assert symbols(main)[0] == "spin"
    assert "__libc_start_main" in symbols(main)


@pytest.mark.parametrize(
    "flags", [("-O2",), ("-O0",), ("-O2", "-no-pie"), ("-O2", "-fno-omit-frame-pointer")]
)
def test_a_c_program_is_unwound_past_stale_return_addresses(sandbox, build, flags):
    program = sandbox.start(build("portrayed.c", "target", "-pthread", *flags))
    main, other = dump_from_outside(sandbox, program.pid, "kinds(p) == ['lock', 'other']")[
        "threads"
    ]
    assert symbols(other)[1:4] == ["with_alloca", "over_litter", "stay"]
    assert symbols(main)[-1] == "_start"
    assert (main["where"], main["python_stack"]) == (None, [])


def test_a_process_that_outlives_its_main_thread_is_still_seen(sandbox, build):
    program = sandbox.start(build("portrayed.c", "target", "-pthread", "-O2"), "leave")
    dumped = dump_from_outside(sandbox, program.pid, "p['state'] == 'Z' and kinds(p) == ['other']")
    assert (dumped["wait_status"], dumped["obstacle"]) == (None, None)
    assert "over_litter" in symbols(dumped["threads"][1])


def test_a_stack_goes_on_through_a_signal_handler(sandbox, library):
    body = """
        start(ctypes.CDLL(sys.argv[1]).in_handler)
        finish(dump_when(lambda p: kinds(p) == ["other"]))
    """
    names = symbols(result_of(sandbox, body, library)["threads"][1])
    assert names.index("stuck_handler") < names.index("in_handler") < names.index("ffi_call")


@pytest.mark.long
def test_thousands_of_dumps_interrupt_no_call_and_leave_nothing_behind(sandbox, library):
    body = """
        native = ctypes.CDLL(sys.argv[1])
        interruptions = ctypes.c_long.in_dll(native, "interruptions")
        def process_state():
            status = open("/proc/self/status").read().splitlines()
            signals = [line for line in status if line.startswith(("SigCgt", "SigIgn", "SigBlk"))]
            timers = os.path.exists("/proc/self/timers") and open("/proc/self/timers").read()
            return signals, timers, os.listdir("/proc/self/fd")
        signal.signal(signal.SIGUSR1, lambda *_: None)
        worker = start(native.call_and_compute)
        while not ctypes.c_long.in_dll(native, "rounds").value:  # It opens a file first.
            time.sleep(0.01)
        before, taken, caught = process_state(), 0, 0
        while taken < 2000 or caught < 50:
            taken += 1
            thread = dump()["threads"][1]
            caught += not thread["wait"] and "call_and_compute" in names(thread)
        result = {"by_us": interruptions.value, "before": before, "after": process_state()}
        while not interruptions.value:  # Check that an ordinary signal does interrupt.
            signal.pthread_kill(worker.ident, signal.SIGUSR1)
            time.sleep(0.001)
        finish(result)
    """
    result = result_of(sandbox, body, library)
    assert result["by_us"] == 0
    assert result["after"] == result["before"]


@pytest.mark.parametrize(
    "use",
    [
        "signal.signal(signal.SIGURG, lambda *_: os._exit(1))",
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])",
    ],
)
def test_a_job_that_uses_sigurg_keeps_it(sandbox, library, use):
    body = f"""
        {use}
        native = ctypes.CDLL(sys.argv[1])
        spinner = start(native.spin)
        while not ctypes.c_long.in_dll(native, "rounds").value:
            time.sleep(0.01)
        dumped = dump()
        status = open(f"/proc/self/task/{{spinner.native_id}}/status").read()
        assert "SigPnd:\\t" + "0" * 16 in status
        finish(dumped)
    """
    spinner = result_of(sandbox, body, library)["threads"][1]
    assert spinner["native_stack"] == []
    assert spinner["python_stack"][0]["function"] == "run"


def test_a_stopped_process_stays_stopped_and_a_zombie_shows_its_status(sandbox):
    script = sandbox.write("sleeper.py", "import os, time\nprint(os.getpid())\ntime.sleep(500)\n")
    job = sandbox.start(*sandbox.guarded(), PYTHON, script)
    pid = int(job.stdout.readline())
    dump_from_outside(sandbox, pid, "kinds(p) == ['sleep']")
    os.kill(pid, signal.SIGSTOP)
    assert (
        dump_from_outside(sandbox, pid, "p['state'] == 'T'")["threads"][0]["source"]
        == "time.sleep(500)"
    )
    assert dump_from_outside(sandbox, pid)["state"] == "T"

    zombie = sandbox.start("sleep", "500")
    os.kill(zombie.pid, signal.SIGKILL)
    dumped = dump_from_outside(sandbox, zombie.pid, "p['state'] == 'Z'")
    assert (dumped["wait_status"], dumped["obstacle"]) == (signal.SIGKILL, None)
    zombie.wait()
    assert dump_from_outside(sandbox, zombie.pid) is None


@pytest.mark.root
def test_a_process_that_may_not_be_read_says_so(sandbox):
    body = """
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        os.setuid(65534)
        finish(dump(child.pid))
    """
    dumped = result_of(sandbox, body)
    assert (dumped["name"], dumped["obstacle"]) == ("cat", "its memory may not be read")
    assert dumped["threads"][0]["native_stack"] == []


def test_too_many_deep_threads_are_counted_and_keep_their_inner_frames(sandbox):
    body = """
        def descend(depth):
            return descend(depth - 1) if depth else time.sleep(500)
        for depth in range(300, 400):
            start(descend, depth)
        def ours():
            ctypes.CDLL(None).prctl(15, b"forkguard")  # PR_SET_NAME
            time.sleep(500)
        start(ours)
        def is_settled(dumped):
            written = sum(thread["count"] for thread in dumped["threads"])
            all_sleep = kinds(dumped) == ["sleep"] * (written - 1)
            return all_sleep and written + dumped["omitted_threads"] == 101
        finish(dump_when(is_settled))
    """
    dumped = result_of(sandbox, body)
    assert dumped["omitted_threads"] > 0
    first = dumped["threads"][1]
    assert first["python_stack"][0]["function"] == "descend"
    assert len(first["python_stack"]) + first["omitted_python_frames"] == 304


@each_python(["3.8", "3.11", "3.14t"])
def test_ending_threads_unloading_and_shutdown_are_harmless(sandbox, library, forker, version):
    body = """
        import _ctypes
        native = ctypes.CDLL(sys.argv[1])
        native.dump_forever(shim.forkguard_dump_threads)
        def load_and_unload():
            _ctypes.dlclose(ctypes.CDLL(sys.argv[2])._handle)
        dumps = ctypes.c_long.in_dll(native, "rounds")
        while dumps.value < 100:
            start(load_and_unload).join()
            child = os.fork()
            if child == 0:
                os._exit(dump()["pid"] != os.getpid())
            dump(child)
            assert os.waitpid(child, 0)[1] == 0
        print("true")
    """
    assert result_of(sandbox, body, library, forker, interpreter=python(version))
