"""mpi4py's own suite makes nearly every call of MPI, with good arguments and bad."""

import re
import subprocess
import tarfile
from importlib.metadata import version

import pytest
from support import HEALTHY_MPI, PYTHON, stall_guard

# Open MPI's other transports crash in this suite by themselves. pt2pt allows only one thread.
ENVIRONMENT = {**HEALTHY_MPI, "OMPI_MCA_btl": "self,vader,tcp", "OMPI_MCA_osc": "sm,pt2pt"}


@pytest.fixture
def suite(sandbox):
    """Only the source distribution has the tests."""
    download = ["download", "--no-deps", "--no-binary=mpi4py", f"mpi4py=={version('mpi4py')}"]
    subprocess.run([PYTHON, "-m", "pip", *download], cwd=sandbox.directory, check=True)
    with tarfile.open(next(sandbox.directory.glob("mpi4py-*.tar.gz"))) as archive:
        archive.extractall(sandbox.directory, filter="data")
    return next(sandbox.directory.glob("mpi4py-*/test/main.py"))


def results(sandbox, suite, *guard):
    # One test listens on the host's own name.
    offline = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    rank = ["sh", "-c", 'exec "$@" 2>"rank-$OMPI_COMM_WORLD_RANK"', "sh", PYTHON, suite, "-v"]
    rank += ["--thread-level=serialized", "-e", "test_spawn"]  # Open MPI hangs in that module.
    job = sandbox.run(*offline, *guard, "mpirun", "-n", 2, *rank, env=ENVIRONMENT, timeout=300)
    logs = [(sandbox.directory / f"rank-{number}").read_text() for number in (0, 1)]
    assert all(re.search(r"(?m)^Ran \d+ tests", log) for log in logs)
    return job.returncode, [re.findall(r"(?m)^(test.*) \.\.\. (\w+)", log) for log in logs]


def test_its_results_are_the_same_and_no_call_is_a_mismatch(sandbox, suite):
    status, plain = results(sandbox, suite)
    assert sum(outcome == "ok" for _, outcome in plain[0]) > 1000
    assert results(sandbox, suite, *stall_guard(sandbox, limit=30)) == (status, plain)
    assert [f["title"] for f in sandbox.report()["findings"] if f["severity"] == "error"] == []
