"""A rank that execs after it has joined its job, or joins it a second time."""

import json
import os
import signal
import subprocess
import textwrap

import pytest
from support import (
    DATA,
    FORKGUARD,
    HEALTHY_MPI,
    JOBS,
    PYTHON,
    horovod_stack,
    line_of,
    place,
    wait_until,
    where,
)

PROBLEM = "exec-after-mpi-init"
OPEN_MPI_ERROR = "An error occurred in MPI_Init"

PRELUDE = """\
import os, subprocess, sys
{before}
from mpi4py import MPI  # joins
{after}
again = [sys.executable, sys.argv[0], "again"]
if "again" in sys.argv:
    print("restarted")
    sys.exit()
"""


def job(sandbox, body, before="", after=""):
    return sandbox.write(
        "job.py", PRELUDE.format(before=before, after=after) + textwrap.dedent(body)
    )


def on_open_mpi(sandbox, *words, mode="log", ranks=1):
    guard = sandbox.guarded(mode) if mode else []
    return sandbox.run(*guard, "mpirun", "-n", ranks, *words, env=HEALTHY_MPI)


def on_mpich(sandbox, *words, mode="log", ranks=2):
    guard = sandbox.guarded(mode) if mode else []
    return sandbox.run(*horovod_stack(), *guard, "mpiexec", "-n", ranks, *words)


def explained(sandbox, text):
    log = sandbox.write("job.log", text)
    return json.loads(sandbox.run(FORKGUARD, "explain", "--format", "json", log).stdout)["findings"]


@pytest.fixture
def restarter(build):
    flags = subprocess.check_output(["mpicc.openmpi", "--showme"], text=True).split()[1:]
    return build("restarter.c", "restarter", "-g", *flags)


@pytest.mark.parametrize("first", ["pass", "MPI.Finalize()"])
@pytest.mark.mpi
def test_an_exec_is_reported_once_and_before_open_mpi_fails(sandbox, first):
    script = job(sandbox, f"{first}\nos.execv(sys.executable, again)  # blame")
    assert OPEN_MPI_ERROR in on_open_mpi(sandbox, PYTHON, script, mode=None).stderr

    result = on_open_mpi(sandbox, PYTHON, script)
    assert result.stderr.count(f"({PROBLEM}; rank 0,") == 1
    assert OPEN_MPI_ERROR in result.stderr
    finding = sandbox.finding()
    assert (finding["problem"], finding["severity"], finding["ranks"]) == (PROBLEM, "error", [0])
    assert where(finding) == place(script)
    assert f"The rank joined the job at job.py:{line_of(script, 'joins')}." in finding["evidence"]
    assert [record["call"] for record in sandbox.records("restart")] == ["execv"]
    assert place(script) not in map(where, sandbox.report()["forks"])
    assert "1 restart on rank 0" in result.stderr

    cause = explained(sandbox, result.stderr)[0]
    assert (cause["problem"], cause["role"], cause["ranks"]) == (PROBLEM, "cause", [0])
    assert cause["where"]["line"] == line_of(script)
    assert set(finding["evidence"]) < set(cause["evidence"])
    assert cause["fixes"] == finding["fixes"]


@pytest.mark.horovod
def test_one_rank_of_horovod_is_named_while_the_job_hangs(sandbox):
    script = JOBS / "restart_horovod.py"
    log = sandbox.directory / "stderr"
    with log.open("w") as stderr:
        command = [*horovod_stack(), *sandbox.guarded(), "mpiexec", "-n", 2, "python", script]
        process = sandbox.start(*command, stderr=stderr)
    wait_until(lambda: f"({PROBLEM}; rank 1," in log.read_text(), 120)
    try:
        finding = sandbox.finding()
        assert process.poll() is None
    finally:
        process.terminate()  # MPICH's ranks have sessions of their own, so it must end them.
        process.wait(60)
    assert (finding["problem"], finding["severity"], finding["ranks"]) == (PROBLEM, "error", [1])
    assert where(finding) == place(script)


@pytest.mark.parametrize("mode", ["raise", "fix"])
@pytest.mark.mpi
def test_a_refused_exec_raises_and_the_job_goes_on(sandbox, mode):
    script = job(
        sandbox,
        """
        import forkguard
        for attempt in (
            lambda: os.execv(sys.executable, again),
            lambda: os.execvpe("true", ["true"], os.environ),
            lambda: os.execve(os.open(sys.executable, os.O_RDONLY), again, env=os.environ),
        ):
            try:
                attempt()
            except forkguard.UnsafeForkError as error:
                print(error.event.problem, error.event.action)
        MPI.COMM_WORLD.barrier()
        """,
    )
    result = on_open_mpi(sandbox, PYTHON, script, mode=mode)
    assert (result.returncode, result.stdout) == (0, f"{PROBLEM} refused\n" * 3)


@pytest.mark.mpi
def test_abort_stops_the_rank_at_the_exec(sandbox):
    script = job(sandbox, "os.execv(sys.executable, again)")
    result = on_open_mpi(sandbox, PYTHON, script, mode="abort")
    assert result.returncode == 128 + signal.SIGABRT
    assert OPEN_MPI_ERROR not in result.stderr
    assert sandbox.finding()["action"] == "aborted"


@pytest.mark.horovod
def test_allow_accepts_the_exec_and_the_start_after_it(sandbox):
    script = job(sandbox, "import forkguard\nwith forkguard.allow(): os.execv(again[0], again)")
    result = on_mpich(sandbox, "python", script, mode="raise")
    assert (result.returncode, result.stdout.count("restarted")) == (0, 2)
    assert sandbox.report()["findings"] == []


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.mpi
def test_install_refuses_an_exec_whether_it_ran_before_or_after_mpi_init(sandbox, when):
    install = f"import forkguard; forkguard.install('raise', {str(sandbox.out)!r})"
    script = job(sandbox, "os.execl(again[0], *again)  # blame", **{when: install})
    result = on_open_mpi(sandbox, PYTHON, script, mode=None)
    assert "UnsafeForkError: forkguard refused an exec" in result.stderr
    assert where(sandbox.finding()) == place(script)


@pytest.mark.parametrize("call", ["execl", "execlp", "execle", "fexecve"])
@pytest.mark.mpi
def test_each_exec_of_a_c_program(sandbox, restarter, call):
    alone = sandbox.run(*sandbox.guarded("raise"), restarter, call, env=HEALTHY_MPI)
    assert (alone.returncode, alone.stdout) == (0, "restarted with two words and 3\n")
    assert sandbox.finding()["severity"] == "warning"

    shutdown = ["finalize"] * (call == "execl")
    result = on_open_mpi(sandbox, restarter, call, *shutdown, mode="raise")
    assert (result.returncode, result.stdout) == (0, f"{call}: {os.strerror(1)}\n")
    assert where(sandbox.finding()) == place(DATA / "native/restarter.c", f"by {call};")


@pytest.mark.horovod
def test_all_ranks_of_mpich_restarting_together_is_a_warning(sandbox):
    script = job(sandbox, "MPI.COMM_WORLD.barrier()\nos.execv(sys.executable, again)")
    for mode in (None, "log"):
        result = on_mpich(sandbox, "python", script, mode=mode)
        assert (result.returncode, result.stdout.count("restarted")) == (0, 2)
    finding = sandbox.finding()
    assert (finding["severity"], finding["ranks"]) == ("warning", [0, 1])
    assert [found["severity"] for found in explained(sandbox, result.stderr)] == ["warning"]


@pytest.mark.horovod
def test_a_lone_rank_of_mpich_is_not_refused(sandbox):
    script = job(sandbox, "os.execv(sys.executable, again)")
    result = on_mpich(sandbox, "python", script, mode="abort", ranks=1)
    assert result.stdout == "restarted\n"
    assert [found["severity"] for found in explained(sandbox, result.stderr)] == ["warning"]
    assert sandbox.finding()["severity"] == "warning"


@pytest.mark.horovod
@pytest.mark.mpi
def test_a_spawned_child_that_starts_mpi(sandbox):
    script = job(sandbox, "print('child', subprocess.run(again).returncode != 0)")
    plain = on_mpich(sandbox, "python", script, mode=None, ranks=1)
    assert (plain.stdout, "Fatal error" in plain.stderr) == ("child True\n", True)

    result = on_open_mpi(sandbox, PYTHON, script, mode="raise")
    assert (result.returncode, result.stdout) == (0, "child True\n")
    assert OPEN_MPI_ERROR not in result.stderr
    finding = sandbox.finding()
    assert (finding["action"], where(finding)) == ("refused", place(script, "joins"))
    assert "__main__" in finding["fixes"][0]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.mpi
def test_a_child_under_install_is_traced_to_its_rank(sandbox, when):
    install = f"forkguard.install('raise', {str(sandbox.out)!r})"
    child = f"import forkguard; {install}; from mpi4py import MPI"
    body = f"subprocess.run([sys.executable, '-c', {child!r}])"
    script = job(sandbox, body, **{when: f"import forkguard; {install}"})
    result = on_open_mpi(sandbox, PYTHON, script, mode=None)
    assert (result.returncode, "refused to let a child" in result.stderr) == (0, True)


@pytest.mark.horovod
def test_a_spawned_child_that_starts_horovod(sandbox):
    script = sandbox.write(
        "job.py",
        """
        import subprocess, sys
        import horovod.torch as hvd
        hvd.init()  # blame
        hvd.init()
        print("child", subprocess.run([sys.executable, __file__]).returncode)
        """,
    )
    result = on_mpich(sandbox, "python", script, mode="raise", ranks=1)
    assert (result.returncode, result.stdout) == (0, "child 1\n")
    assert "Horovod initialization failed" in result.stderr
    assert where(sandbox.finding()) == place(script)
    assert [record["call"] for record in sandbox.records("restart")] == ["horovod_init"]


@pytest.mark.mpi
def test_a_restart_through_a_shell_is_caught_at_the_second_start(sandbox):
    script = job(
        sandbox, "MPI.Finalize()\nos.execvp('sh', ['sh', '-c', 'exec \"$@\"', 'sh', *again])"
    )
    on_open_mpi(sandbox, PYTHON, script)
    (record,) = sandbox.records("restart")
    assert (record["call"], record["conditions"]) == ("MPI_Init_thread", ["second-start"])


@pytest.mark.parametrize(
    ("start", "restart"),
    [
        (["job.py"], "os.chdir('/'); os.execv(again[0], [again[0], '-uW', 'ignore', here])"),
        (["-m", "job"], "os.execv(again[0], again)"),
        (["-m", "mpi4py", "job.py"], "os.execv(again[0], again)"),
        (["job.py"], "os.chmod(here, 0o700); os.execv(here, [here])"),
    ],
)
@pytest.mark.mpi
def test_the_same_script_by_another_name(sandbox, start, restart):
    script = job(sandbox, f"here = os.path.abspath(__file__)\nMPI.Finalize()\n{restart}")
    script.write_text(f"#!{PYTHON}\n{script.read_text()}")
    assert "refused an exec" in on_open_mpi(sandbox, PYTHON, *start, mode="raise").stderr


@pytest.mark.horovod
def test_other_execs_and_nested_jobs_are_not_restarts(sandbox):
    sandbox.write("other.py", "print('other')")
    sandbox.write("text", "neither a binary nor a script").chmod(0o700)
    sandbox.write("orphan", "#!/no/such/interpreter").chmod(0o700)
    script = job(
        sandbox,
        """
        subprocess.run(["true"], check=True)
        if os.fork() == 0:
            os.execvp("true", ["true"])
        os.wait()
        for name in ("no-such-program", "./other.py", "./text", "./orphan"):
            try:
                os.execvp(name, [name])
            except OSError:
                pass
        clean = {k: v for k, v in os.environ.items() if not k.startswith(("PMI", "HYDRA"))}
        subprocess.run(again, env={**clean, "FI_TCP_IFACE": "lo"}, check=True)
        subprocess.run(["mpiexec", "-n", "1", *again], check=True)
        MPI.Finalize()
        os.execv(sys.executable, [sys.executable, "other.py"])
        """,
    )
    result = on_mpich(sandbox, "python", script, mode="abort", ranks=1)
    assert (result.returncode, result.stdout) == (0, "restarted\nrestarted\nother\n")
    assert sandbox.records("restart") == []


@pytest.mark.mpi
def test_the_child_of_a_singleton_may_start_mpi(sandbox):
    script = job(sandbox, "subprocess.run(again, check=True)")
    result = sandbox.guard(PYTHON, script, mode="abort", env=HEALTHY_MPI)
    assert (result.returncode, result.stdout, result.stderr) == (0, "restarted\n", "")
