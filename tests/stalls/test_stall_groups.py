"""A stall inside a group of ranks blames a member of it, or nobody."""

import pytest
from support import JOBS, stall_guard, stall_of
from support.stall_jobs import ENVIRONMENT, launch

JOB = JOBS / "stall_in_group.py"


def blamed(sandbox, framework, *arguments, is_guarded=True):
    stack, launcher = launch(framework, 3)
    command = [*stack, *(stall_guard(sandbox) if is_guarded else []), *launcher, JOB, *arguments]
    assert sandbox.run(*command, env=ENVIRONMENT).returncode == 124
    stall = stall_of(sandbox.report()["findings"])
    assert [entry["ranks"] for entry in stall["waiting"]] == [[0]]
    ranks = [rank for entry in stall["missing"] for rank in entry["ranks"]]
    assert ("members are not all known" in stall["title"]) == (not ranks)
    return ranks


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("way", "ranks"),
    [
        ("among_many", [1]),
        ("made_from_a_group", [1]),
        ("duplicated_without_blocking", [1]),
        ("graph", [1]),
        ("intercommunicator", [1]),
        ("merged", [1]),
        ("never_made", []),
    ],
)
def test_communicator(sandbox, way, ranks):
    assert blamed(sandbox, "mpi", "mpi", way) == ranks


@pytest.mark.horovod
def test_communicator_of_mpich(sandbox):
    assert blamed(sandbox, "horovod", "mpi", "intercommunicator") == [1]


@pytest.mark.mpi
def test_communicator_from_before_install(sandbox):
    assert blamed(sandbox, "mpi", "mpi", "made_before_install", is_guarded=False) == [1]


@pytest.mark.horovod
@pytest.mark.parametrize("way", ["scattered", "with_a_reused_id"])
def test_process_set(sandbox, way):
    assert blamed(sandbox, "horovod", "horovod", way) == [1]


@pytest.mark.torch
@pytest.mark.parametrize(
    ("way", "ranks"), [("split", [1]), ("unhooked", [1]), ("unlisted", []), ("being_made", [1])]
)
def test_process_group(sandbox, way, ranks):
    assert blamed(sandbox, "torch", "torch_distributed", way) == ranks
