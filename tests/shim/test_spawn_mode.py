"""--mode spawn: fork + exec without the fork, on the real libfabric 1.11.0."""

import pytest
from support import (
    IMPORTABLE,
    JOBS,
    LIBRARY_TEXT,
    PYTHON,
    place,
    python,
    where,
)
from support.pythons import PYTHON_VERSIONS, each_python

# Where subprocess never uses vfork, or subprocess._USE_VFORK can turn it off.
CAN_AVOID_VFORK = ("3.8", "3.9", "3.11", "3.12", "3.13")


@pytest.mark.parametrize("version", ["3.8", "3.9"])
@pytest.mark.mpi
@pytest.mark.pythons
def test_the_job_that_aborts_finishes(sandbox, efa, version):
    job = JOBS / "subprocess_job.py"
    command = ["mpirun", "-n", "2", python(version), job]
    assert LIBRARY_TEXT in sandbox.run(*efa, *command).stderr

    result = sandbox.guard(*command, mode="spawn", stack=efa)
    assert (result.returncode, result.stdout) == (0, "the tool ran in /\n")
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("forkguard[")]
    assert "spawned the child, since a fork would abort the job" in line
    finding = sandbox.finding()
    assert (where(finding), finding["ranks"]) == (place(job), [1])
    assert (finding["action"], finding["severity"]) == ("spawned", "warning")
    assert any("Python 3.10" in cure for cure in finding["fixes"])


@each_python(PYTHON_VERSIONS)
@pytest.mark.root
def test_every_argument_and_error_keeps_its_meaning(sandbox, efa, version):
    command = [python(version), JOBS / "subprocess_arguments.py"]
    by_fork = sandbox.run(*efa, *command, env={"RDMAV_FORK_SAFE": 1})
    assert (by_fork.returncode, by_fork.stdout.splitlines()[-1]) == (0, "forkserver 5")

    by_spawn = sandbox.guard(*command, mode="spawn", stack=efa)
    assert by_spawn.stdout == by_fork.stdout
    spawned = [fork["count"] for fork in sandbox.report()["forks"] if fork["action"] == "spawned"]
    assert sum(spawned) >= (20 if version.rstrip("t") in CAN_AVOID_VFORK else 2)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("os.fork()", "this is os.fork() or a native fork"),
        ("subprocess.run(['true'], preexec_fn=os.getpid)", "A preexec_fn needs a real fork"),
    ],
)
def test_what_cannot_be_redirected_is_reported_as_such(sandbox, efa, call, reason):
    job = sandbox.script(f"import subprocess\nstart_fabric()\n{call}")
    result = sandbox.guard(PYTHON, job, mode="spawn", stack=efa)
    assert result.stderr.index(reason) < result.stderr.index(LIBRARY_TEXT)
    assert "--mode fix" in sandbox.finding()["fixes"][0]
    assert sandbox.finding()["severity"] == "error"


@pytest.mark.pythons
@pytest.mark.rdma
def test_a_safe_fork_is_left_alone(sandbox):
    job = sandbox.script("import subprocess\nstart_fabric()\nsubprocess.run(['true'])")
    result = sandbox.guard(python("3.9"), job, mode="spawn")
    assert (result.returncode, result.stderr) == (0, "")
    assert [fork["action"] for fork in sandbox.report()["forks"]] == ["logged"]


@pytest.mark.pythons
def test_no_handler_runs_and_nothing_is_left_behind(sandbox, efa, fake_libfabric):
    job = sandbox.script("""
        import subprocess, forkguard
        start_fabric()
        ctypes.CDLL(sys.argv[1]).arm_harmless_handler()
        forkguard.install(mode="spawn")
        before = os.listdir("/proc/self/fd")
        for program in ["true", "no-such-program"] * 200:
            try: subprocess.run([program], capture_output=True)
            except FileNotFoundError: pass
        assert os.listdir("/proc/self/fd") == before
        assert open(f"/proc/self/task/{os.getpid()}/children").read() == ""
    """)
    result = sandbox.run(*efa, python("3.9"), job, fake_libfabric("1.18.0"), env=IMPORTABLE)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (0, "", 1)
