"""C and Fortran programs that hang in each part of MPI. tests/slow runs these on MPICH too."""

import re
import signal
import time

import pytest
from support import DATA, FORKGUARD, line_of, place, stall_guard, stall_of, wait_until, where
from support.stall_jobs import (
    ENVIRONMENT,
    causes,
    compile_mpi,
    ended_stall,
    launch,
    text_of,
    waiting,
)

pytestmark = pytest.mark.mpi

SOURCE = DATA / "native/mpi_stall.c"


@pytest.fixture
def library():
    return "mpi"


@pytest.fixture
def program(sandbox, library):
    return compile_mpi(sandbox, library, "mpi_stall.c")


@pytest.fixture
def hang(sandbox, library):
    def run(ranks, *command, **options):
        stack = launch(library, ranks)[0]
        stall = ended_stall(sandbox, "mpiexec", "-n", ranks, *command, stack=stack, **options)
        assert not re.search("(?i)python|forkguard\\.|torch|hvd|DDP", text_of(stall))
        return stall

    return run


@pytest.mark.parametrize(
    ("way", "call", "ranks"),
    [
        ("pairs", "MPI_Allreduce", 4),
        ("probe_loop", "MPI_Iprobe", 2),
        ("write_all", "MPI_File_write_ordered", 2),
        ("fence", "MPI_Win_fence", 2),
    ],
)
def test_rank_never_gets_to_the_call(hang, program, way, call, ranks):
    stall = hang(ranks, program, way)
    assert (stall["ranks"], where(stall)) == ([1], place(SOURCE))
    assert waiting(stall) == [([0], call, place(SOURCE, f"{way} waits"))]


@pytest.mark.parametrize(
    ("way", "call", "ranks"),
    [
        ("persistent", "MPI_Wait", 2),
        ("wait_all", "MPI_Waitall", 3),
        ("test_loop", "MPI_Test", 2),
        ("test_each", "MPI_Test", 3),
    ],
)
def test_request_has_the_line_that_posted_it(hang, program, way, call, ranks):
    stall = hang(ranks, program, way)
    assert (stall["ranks"], where(stall)) == ([1], place(SOURCE))
    assert waiting(stall) == [([0], call, place(SOURCE, f"{way} waits"))]
    assert f"mpi_stall.c:{line_of(SOURCE, f'{way} posts')}" in stall["evidence"][0]


@pytest.mark.parametrize(
    ("way", "ranks", "blamed"),
    [("probe_and_test", 3, [1]), ("test_once_then_loop", 3, [1]), ("poll_two_ranks", 4, [1, 2])],
)
def test_loop_waits_for_all_that_it_polls_and_no_other_rank(hang, program, way, ranks, blamed):
    assert hang(ranks, program, way)["ranks"] == blamed


@pytest.mark.parametrize("way", ["many_requests", "old_requests"])
def test_wait_follows_each_of_many_requests(hang, program, way):
    stall = hang(3, program, way)
    assert stall["ranks"] == [1]
    assert "for MPI_Irecv from rank 1" in stall["evidence"][0]


@pytest.mark.parametrize(
    "way",
    [
        "sender_has_many_peers",
        "culprit_has_many_peers",
        "taken_from_any_source",
        "received_from_any_source",
    ],
)
def test_peer_of_a_request_that_has_finished_is_not_blamed(hang, program, way):
    assert hang(3, program, way)["ranks"] == [1]


@pytest.mark.parametrize(
    "way", ["too_many_requests", "own_request", "own_request_alone", "all_have_many_peers"]
)
def test_wait_for_an_unknown_request_blames_no_rank(hang, program, way):
    stall = hang(3, program, way)
    assert (stall["ranks"], "not all known" in stall["title"]) == ([], True)


def test_holder_of_a_lock_is_blamed_and_not_its_target(hang, program):
    stall = hang(3, program, "lock")
    assert (stall["ranks"], where(stall)) == ([1], place(SOURCE))


@pytest.mark.parametrize(
    ("way", "ranks", "cause", "words"),
    [
        ("wrong_tag", [1], "unmatched-receive", ["tag 5", "tag 6"]),
        ("wrong_root", [1], "different-root", ["root 0", "root 1"]),
        ("ring", [0, 1, 2], "message-cycle", ["0 > 1 > 2 > 0", "MPI_Sendrecv"]),
    ],
)
def test_calls_that_do_not_fit(hang, program, way, ranks, cause, words):
    stall = hang(3, program, way)
    assert (causes(stall), where(stall)) == ([(ranks, cause)], place(SOURCE, f"{way} differs"))
    assert [word for word in words if word not in text_of(stall)] == []


@pytest.mark.parametrize("binding", [1, 2, 3], ids=["mpif.h", "mpi", "mpi_f08"])
def test_fortran(sandbox, hang, library, binding):
    source = DATA / "native/mpi_stall.F90"
    stall = hang(2, compile_mpi(sandbox, library, source.name, f"-DBINDING={binding}"), limit=2)
    assert (stall["ranks"], where(stall)) == ([1], place(source))
    assert waiting(stall) == [([0], "MPI_Allreduce", place(source, "the others"))]


@pytest.mark.namespaces
def test_each_rank_in_a_pid_namespace(hang, program):
    alone = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    env = {"OMPI_MCA_btl": "self,tcp", "MPIR_CVAR_NOLOCAL": 1, "NO_WINDOWS": 1}
    stall = hang(2, *alone, program, "message", env=env)
    assert (stall["ranks"], where(stall)) == ([1], place(SOURCE))


def test_every_frame_keeps_its_line_after_a_rebuild(sandbox, hang, library, program):
    before = hang(2, program, "message")
    lines = [frame["line"] for frame in before["stacks"][0]["source_stack"]]
    assert lines[:2] == [line_of(SOURCE), line_of(SOURCE, "outer frame")]
    compile_mpi(sandbox, library, "mpi_stall.c", "-O2")
    assert stall_of(sandbox.report()["findings"]) == before


def test_results_and_a_profilers_calls_are_unchanged(sandbox, library, program):
    profiler = compile_mpi(sandbox, library, "mpi_profiler.c", "-shared", "-fPIC", name="pmpi.so")
    stack, _ = launch(library, 3)
    job = ["mpiexec", "-n", 3, "sh", "-c", f'LD_PRELOAD="{profiler} $LD_PRELOAD" {program} healthy']
    for guard in [], stall_guard(sandbox):
        result = sandbox.run(*stack, *guard, *job, env=ENVIRONMENT)
        assert sorted(result.stdout.splitlines()) == ["profiled"] * 6 + ["sum 6"] * 3
    assert sandbox.report()["findings"] == []


def test_call_through_a_profiler_has_the_programs_line(sandbox, hang, library):
    profiled = compile_mpi(sandbox, library, "mpi_stall.c", DATA / "native/mpi_profiler.c")
    stall = hang(3, profiled, "wrong_tag")
    assert causes(stall) == [([1], "unmatched-receive")]
    assert [(ranks, call) for ranks, call, _ in waiting(stall)] == [([0, 2], "MPI_Barrier")]


def test_wrong_type_gives_a_wrong_sum_and_is_found(sandbox, library, program):
    job = ["mpiexec", "-n", 3, program, "wrong_type"]
    result = sandbox.run(*launch(library, 3)[0], *stall_guard(sandbox), *job, env=ENVIRONMENT)
    found = sandbox.finding()
    assert (result.returncode, found["problem"], found["ranks"]) == (0, "collective-mismatch", [1])
    assert where(found) == place(SOURCE, "wrong_type differs")
    assert [side["type"] for side in found["divergence"]["sides"]] == ["int32", "float32"]
    explained = sandbox.run(FORKGUARD, "explain", "-", stdin_text=result.stderr)
    assert (explained.returncode, found["title"] in explained.stdout) == (1, True)


@pytest.mark.parametrize("is_inside", [False, True], ids=["outside", "inside"])
def test_job_that_is_told_to_stop_leaves_its_report(sandbox, program, is_inside):
    guard, launcher = stall_guard(sandbox, limit=3600), ["mpirun", "-n", 2]
    command = [*launcher, *guard] if is_inside else [*guard, *launcher]
    job = sandbox.start(*command, program, "message", env=ENVIRONMENT)
    wait_until(lambda: "in MPI_Wait" in sandbox.run(FORKGUARD, "stacks", sandbox.out).stdout)
    time.sleep(2)  # A shorter wait is no stall.
    job.send_signal(signal.SIGTERM)
    stderr = job.communicate(timeout=30)[1]
    stall = stall_of(sandbox.report()["findings"])
    assert (stall["outcome"], stall["ranks"], where(stall)) == ("stopped", [1], place(SOURCE))
    assert stall["title"] in stderr
