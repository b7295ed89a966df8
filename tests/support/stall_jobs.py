"""What the tests of stalls share to start real jobs."""

import re
import textwrap

import pytest

from support import DATA, HEALTHY_MPI, JOBS, PYTHON, horovod_stack, stall_guard, stall_of, where
from support.stacks import cached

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


def compile_mpi(sandbox, library, source, *flags, name="program"):
    """Build a C or Fortran file for "mpi", which is Open MPI, or for the MPICH of "horovod"."""
    is_fortran = source.endswith("90")
    source, program = DATA / "native" / source, sandbox.directory / name
    if library == "horovod":
        root = cached("horovod-stack")
        compiler = ["gfortran" if is_fortran else "cc", f"-I{root}/include", source]
        compiler += [f"{root}/lib/libmpifort.so"] * is_fortran + [f"{root}/lib/libmpi.so"]
        compiler += [f"-Wl,-rpath,{root}/lib,--allow-shlib-undefined"]
    else:
        compiler = ["mpifort" if is_fortran else "mpicc", source]
    assert sandbox.run(*compiler, "-g", "-rdynamic", *flags, "-o", program).returncode == 0
    return program


def has_data_lines(log):
    return bool(re.search(r"\]: +data ", log))


def ended_stall(sandbox, *command, stack=(), limit=1, env=None):
    """Run a job that --kill-on-stall has to end, and return its stall."""
    guard = stall_guard(sandbox, limit=limit)
    result = sandbox.run(*stack, *guard, *command, env={**ENVIRONMENT, **(env or {})})
    assert result.returncode == 124
    stall = stall_of(sandbox.report()["findings"])
    assert (stall["severity"], stall["outcome"]) == ("error", "ended")
    assert stall["title"] in result.stderr
    assert not has_data_lines(result.stderr)
    return stall


def text_of(finding):
    return " ".join([finding["title"], *finding["evidence"], *finding["fixes"]])


def causes(stall):
    return [(entry["ranks"], entry["cause"]) for entry in stall["missing"]]


def waiting(stall):
    return [(entry["ranks"], entry["call"], where(entry)) for entry in stall["waiting"]]
