"""Forks in hostile places, a few of each. tests/slow/test_long_stress.py makes many."""

import re
import subprocess

import pytest
from support import PACKAGE, PYTHON, place, where
from support.stress import (
    CASES,
    IS_SANITIZED,
    check_case,
    check_growth,
    check_sigkill,
)

DEEP_AND_LATE = """
    import atexit
    sys.setrecursionlimit(11_000)
    start_fabric(os.environ["FABRIC"])
    def descend(depth):
        return descend(depth - 1) if depth else reap(os.fork())  # deepest
    descend(10_000)

    class Last:
        def __del__(self, fork=ctypes.CDLL(None).fork, leave=os._exit, wait=os.waitpid):
            wait(fork() or leave(0), 0)
    last = Last()
    atexit.register(lambda: reap(os.fork()))  # at exit
    # After Python has gone:
    ctypes.CDLL(None).on_exit(ctypes.CDLL(sys.argv[1]).by_fork, None)
"""


@pytest.mark.parametrize("case", CASES)
def test_a_fork_in_a_hostile_place_is_made_and_counted(rig, case):
    check_case(rig, "fix-armed", case, 60)


def test_a_crash_handler_may_fork_after_the_stack_ran_out_inside_the_shim(rig):
    assert rig.sandbox.run(*rig.job("after_stack_overflow", 1)).returncode == 0
    rig.run("log", "after_stack_overflow", 1)


@pytest.mark.parametrize("guard", ["fix-armed", "watch-armed"])
def test_10000_python_frames_and_each_stage_of_shutdown(rig, forker, guard):
    job = rig.sandbox.script(DEEP_AND_LATE)
    assert rig.sandbox.run(*rig.guarded(guard), PYTHON, job, forker).returncode == 0
    assert rig.forks() == (4, {"skipped"})
    deep, at_exit, _, _ = rig.sandbox.records("fork")
    assert (where(deep), where(at_exit)) == (place(job, "deepest"), place(job, "at exit"))
    assert len(deep["python_stack"]) + deep["omitted_python_frames"] == 10_002


@pytest.mark.namespaces
def test_a_disk_that_fills_in_the_middle_of_a_record(rig):
    sandbox = rig.sandbox
    small = sandbox.in_mount_namespace("mkdir records; mount -t tmpfs -o size=4k small records")
    keeping = ["sh", "-c", '"$@" && cp -rp records kept', "sh"]
    rig.run("fix-armed", "measuring_growth", 200, around=[*small, *keeping])
    (kept,) = (sandbox.directory / "kept").glob("*.jsonl")
    assert kept.stat().st_size == 4096
    (fork,) = sandbox.report(kept.parent)["forks"]
    assert 0 < fork["count"] < 200


def test_records_are_read_after_sigkill(rig):
    check_sigkill(rig, "fix-armed", rounds=2)


def test_many_forks_leak_no_descriptors_or_memory(rig):
    check_growth(rig, "fix-armed", 1000)


@pytest.mark.skipif(IS_SANITIZED, reason="every table has guard zones")
def test_the_shim_reserves_under_a_mebibyte_for_its_data():
    segments = subprocess.check_output(["readelf", "-lW", PACKAGE / "libforkguard.so"], text=True)
    (size,) = re.findall(r"LOAD.* (0x\w+) RW ", segments)
    assert int(size, 16) < 2**20


@pytest.mark.skipif(IS_SANITIZED, reason="the sanitizer needs memory of its own")
def test_a_thread_dump_without_memory_shows_the_main_thread_and_counts_the_rest(sandbox):
    job = sandbox.script("""
        import json, resource, threading, time
        for _ in range(5):
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        text = ctypes.create_string_buffer(96 * 1024)
        dump_threads = ctypes.CDLL(None).forkguard_dump_threads
        for limit in (0, resource.RLIM_INFINITY):
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
            dump_threads(0, text, ctypes.c_size_t(len(text)))
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
            print(json.loads(text.value)["omitted_threads"])
    """)
    assert sandbox.guard(PYTHON, job).stdout.split() == ["4", "0"]
