"""A stall inside a group of ranks blames a member of it, or nobody."""

import pytest
from support import HEALTHY_MPI, JOBS, PYTHON, horovod_stack, stall_guard, stall_of

JOB = JOBS / "stall_in_group.py"
ENVIRONMENT = {**HEALTHY_MPI, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
OPEN_MPI = ["mpirun", "-n", 3, PYTHON]
MPICH = ["mpiexec", "-n", 3, "python"]
TORCHRUN = [PYTHON, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1", "--standalone"]


def blamed(sandbox, *command):
    assert sandbox.run(*command, env=ENVIRONMENT).returncode == 124
    stall = stall_of(sandbox.report()["findings"])
    assert [camp["ranks"] for camp in stall["waiting"]] == [[0]]
    ranks = [rank for party in stall["missing"] for rank in party["ranks"]]
    assert ("members are not all known" in stall["title"]) == (not ranks)
    return ranks


@pytest.mark.parametrize(
    ("way", "ranks"),
    [
        ("among_many", [1]),
        ("made_from_a_group", [1]),
        ("duplicated_without_blocking", [1]),
        ("graph", [1]),
        ("two_sides", [1]),
        ("merged", [1]),
        ("never_made", []),
    ],
)
def test_communicator(sandbox, way, ranks):
    assert blamed(sandbox, *stall_guard(sandbox), *OPEN_MPI, JOB, "mpi", way) == ranks


def test_communicator_of_mpich(sandbox):
    command = [*horovod_stack(), *stall_guard(sandbox), *MPICH, JOB, "mpi", "two_sides"]
    assert blamed(sandbox, *command) == [1]


def test_communicator_from_before_install(sandbox):
    assert blamed(sandbox, *OPEN_MPI, JOB, "mpi", "made_before_install") == [1]


@pytest.mark.parametrize("way", ["scattered", "with_a_reused_id"])
def test_process_set(sandbox, way):
    guard = stall_guard(sandbox, limit=2)
    assert blamed(sandbox, *horovod_stack(), *guard, *MPICH, JOB, "horovod", way) == [1]


@pytest.mark.parametrize(
    ("way", "ranks"), [("split", [1]), ("unhooked", [1]), ("unlisted", []), ("being_made", [1])]
)
def test_process_group(sandbox, way, ranks):
    command = [*TORCHRUN, "--nproc-per-node", 3, JOB, "torch_distributed", way]
    assert blamed(sandbox, *stall_guard(sandbox, limit=2), *command) == ranks
