"""Each hostile place under each way of guarding. STRESS_SEED picks another series of choices."""

import signal
import subprocess
from pathlib import Path

import pytest
from support import FORKGUARD, python, wait_until
from support.stress import CASES, check_case, check_growth, check_sigkill, each_guard

FORKS = {"among_threads": 1200, "in_signal_handler": 600}


@each_guard
@pytest.mark.parametrize("case", CASES)
def test_every_fork_is_made_and_counted(rig, guard, case):
    if "watch" in guard and case == "in_signal_handler":
        pytest.skip("with a second thread glibc itself hangs, as the last test shows")
    check_case(rig, guard, case, FORKS.get(case, 90))


def test_100000_forks_and_nothing_grows(rig):
    check_growth(rig, "fix-armed", 100_000)


@pytest.mark.parametrize("guard", ["log", "log-armed", "fix-real", "watch-armed"])
def test_nothing_grows(rig, guard):
    check_growth(rig, guard, 1500)


@pytest.mark.parametrize("guard", ["log", "fix-armed", "watch-armed"])
def test_records_are_read_after_sigkill(rig, guard):
    check_sigkill(rig, guard, rounds=5)


def test_the_watchdog_that_steps_aside_for_each_fork_leaves_nothing_behind(rig):
    job = rig.sandbox.script("""
        for _ in range(3):
            for _ in range(400):
                reap(os.fork())
            with open("/proc/self/maps") as maps:
                print([len(list(x)) for x in (maps, *map(os.scandir, sys.argv[1:]))])
    """)
    listings = "/proc/self/fd", "/proc/self/task"
    result = rig.sandbox.run(*rig.guarded("watch-armed"), python("3.13"), job, *listings)
    _, early, late = result.stdout.splitlines()
    assert (result.returncode, result.stderr, late) == (0, "", early)


def test_stacks_are_taken_while_threads_fork(rig):
    sandbox = rig.sandbox
    job = sandbox.start(*rig.command("watch-armed", "among_threads", 2000))
    wait_until(lambda: any('"fork"' in path.read_text() for path in sandbox.out.glob("*.jsonl")))
    answers = []
    while job.poll() is None:
        answers.append(sandbox.run(FORKGUARD, "stacks", sandbox.out).stdout)
    assert job.returncode == 0
    assert any("host.py" in answer for answer in answers)
    assert rig.forks() == (2000, {"skipped"})


def test_without_forkguard_a_library_must_not_leave_while_its_fork_handler_runs(rig):
    assert rig.sandbox.run(*rig.job("unloading_a_handler", 1)).returncode == -signal.SIGSEGV


def test_without_forkguard_a_threaded_process_hangs_if_a_signal_handler_forks_in_malloc(rig):
    job = rig.sandbox.start(*rig.job("interrupting_malloc", 10**9))
    wait_until(lambda: "futex" in Path(f"/proc/{job.pid}/wchan").read_text())
    with pytest.raises(subprocess.TimeoutExpired):
        job.wait(1)
