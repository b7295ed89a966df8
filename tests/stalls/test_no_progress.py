"""Jobs in which nobody waits for a rank, and waits that the job expects."""

import pytest
from support import PYTHON, line_of, place, stall_guard, stall_of, wait_until, where
from support.hung_jobs import start_logged
from support.stall_jobs import ENVIRONMENT, TORCHRUN, stall_script

import forkguard

TITLE = "the job makes no progress"


def test_idle_process_is_a_warning_that_is_said_once_and_ends_nothing(sandbox):
    job = sandbox.script("""
        import threading
        threading.Event().wait(2.5)  # blame
        sum(range(10**7))
        threading.Event().wait(2.5)
    """)
    result = sandbox.run(*stall_guard(sandbox), PYTHON, job)
    assert (result.returncode, result.stderr.count(f"warning: {TITLE}")) == (0, 1)
    assert f"job.py:{line_of(job)} in" in result.stderr


@pytest.mark.long
def test_busy_process_is_left_in_peace(sandbox):
    job = sandbox.script("import time\nend = time.time() + 3\nwhile time.time() < end: pass")
    assert sandbox.run(*stall_guard(sandbox), PYTHON, job).stderr == ""


@pytest.mark.mpi
@pytest.mark.parametrize("is_inside", [False, True], ids=["outside", "inside"])
def test_odd_one_out_comes_first(sandbox, is_inside):
    job = stall_script(
        sandbox,
        """
        import queue, threading
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
        stall_limit.apply()
        if MPI.COMM_WORLD.rank == 1:
            queue.Queue().get()  # blame
        threading.Event().wait()
    """,
    )
    guard, launcher = stall_guard(sandbox), ["mpirun", "-n", 3]
    command = [*launcher, *guard] if is_inside else [*guard, *launcher]
    process, output = start_logged(sandbox, *command, PYTHON, job, env=ENVIRONMENT)
    wait_until(lambda: TITLE in output())
    stall = stall_of(sandbox.report()["findings"])
    assert (stall["severity"], where(stall)) == ("warning", place(job))
    assert [entry["ranks"] for entry in stall["missing"]] == [[1], [0, 2]]
    assert (process.poll(), output().count(TITLE)) == (None, 1)


@pytest.mark.torch
def test_agent_whose_other_node_never_comes(sandbox):
    meeting = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-id=1"]
    job = [PYTHON, *TORCHRUN[:-1], *meeting, sandbox.script("")]
    process, output = start_logged(sandbox, *stall_guard(sandbox, limit=2), *job, env=ENVIRONMENT)
    wait_until(lambda: "waits in its rendezvous" in output(), 60)
    assert process.poll() is None


@pytest.mark.mpi
def test_expect_wait_on_one_rank_lifts_the_limit_on_all_until_it_ends(sandbox):
    job = stall_script(
        sandbox,
        """
        import threading, forkguard
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        world.Barrier()
        stall_limit.apply()
        if world.rank == 1:
            with forkguard.expect_wait():
                threading.Event().wait(6)
        world.Barrier()
        if world.rank == 1:
            threading.Event().wait()  # blame
        world.Barrier()
    """,
    )
    command = [*stall_guard(sandbox, limit=2), "mpirun", "-n", 2, PYTHON, job]
    assert sandbox.run(*command, env=ENVIRONMENT).returncode == 124
    stall = sandbox.finding()
    assert (stall["ranks"], where(stall), stall["count"]) == ([1], place(job), 1)


def test_expect_wait_needs_no_shim_and_hides_no_exception():
    with pytest.raises(KeyError), forkguard.expect_wait():
        raise KeyError
