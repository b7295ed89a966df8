"""What the tests of stalls share to start real jobs."""

import textwrap

import pytest

from support import HEALTHY_MPI, JOBS, PYTHON, horovod_stack

ENVIRONMENT = {
    **HEALTHY_MPI,
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "RES_OPTIONS": "attempts:0",  # torch's store looks up each peer's name. Send no DNS query.
}
TORCHRUN = ["-m", "torch.distributed.run", "--local-addr", "127.0.0.1", "--standalone"]


def on(framework, *values):
    """A test's parameters, starting with a framework, marked as needing that framework."""
    return pytest.param(framework, *values, marks=getattr(pytest.mark, framework))


def launch(framework, ranks):
    """Return what goes before forkguard, and what goes after it. "horovod" runs on MPICH."""
    if framework == "horovod":
        return horovod_stack(), ["mpiexec", "-n", ranks, "python"]
    if framework == "torch":
        return [], [PYTHON, *TORCHRUN, "--nproc-per-node", ranks]
    return [], ["mpirun", "-n", ranks, PYTHON]


def stall_script(sandbox, body):
    """Write a job that has no limit until it calls stall_limit.apply()."""
    sandbox.write("stall_limit.py", (JOBS / "stall_limit.py").read_text())
    return sandbox.script(f"import stall_limit\n{textwrap.dedent(body)}")
