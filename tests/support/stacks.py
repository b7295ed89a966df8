"""What a test can need beyond gcc and the `test` extra. Each name here is a pytest marker."""

import functools
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("RIG_CACHE") or Path.home() / ".cache/forkguard-rigs")

# Each marker, with what it stands for and how to tell that it is here.
STACKS = {
    "mpi": (
        "Open MPI, gfortran and mpi4py",
        lambda: _programs("mpirun", "mpicc", "gfortran") and find_spec("mpi4py"),
    ),
    "rdma": ("the system's libfabric and libibverbs", lambda: _can_load("fabric", "ibverbs")),
    "torch": ("PyTorch and NumPy", lambda: find_spec("torch") and find_spec("numpy")),
    "efa": ("libfabric 1.11.0 and its Open MPI", lambda: _built("efa-stack") and is_present("mpi")),
    "horovod": ("Horovod and MPICH", lambda: _built("horovod-stack/.complete")),
    "ml": ("polars, JAX, Ray and the like", lambda: _built("ml-stack/.complete")),
    "cuda": ("PyTorch for CUDA, on stand-ins", lambda: _built("nccl-stack/.complete")),
    "pythons": ("other releases of Python", lambda: _built("python-*")),
    "glibcs": ("old releases of glibc", lambda: _built("glibc-*")),
    "libfabrics": ("other releases of libfabric", lambda: _built("libfabric-*")),
    "actionlint": ("actionlint and shellcheck", lambda: _built("actionlint")),
    "modules": ("Lmod and Environment Modules", lambda: _built("lmod") and _built("environment-*")),
    "slurm": ("Slurm", lambda: Path("/usr/sbin/slurmctld").exists()),
    "chromium": ("Chromium", lambda: _programs("chromium")),
    "strace": ("strace", lambda: _programs("strace")),
    "cxx": ("a C++ compiler", lambda: _programs("c++")),
    "readers": ("the `readers` extra", lambda: find_spec("junitparser")),
    "root": ("root", lambda: os.geteuid() == 0),
    "namespaces": ("the right to make namespaces", lambda: _can_unshare()),
}

# The marker of each directory in the cache, by the first word of its name.
_CACHED = {
    "efa": "efa",
    "horovod": "horovod",
    "ml": "ml",
    "python": "pythons",
    "pytest": "pythons",
    "cffi": "pythons",
    "glibc": "glibcs",
    "libfabric": "libfabrics",
    "actionlint": "actionlint",
    "lmod": "modules",
    "environment": "modules",
}

# The markers of the running test. selection.py sets them.
current_markers = set()


def _programs(*names):
    return all(map(shutil.which, names))


def _succeeds(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


def _can_load(*names):
    """In a child, since libfabric installs signal handlers."""
    code = "; ".join(f"ctypes.CDLL('lib{name}.so.1')" for name in names)
    return _succeeds(sys.executable, "-c", f"import ctypes; {code}")


def _built(pattern):
    return any(CACHE.glob(pattern))


def _can_unshare():
    return _programs("unshare") and _succeeds("unshare", "-nump", "-f", "true")


@functools.lru_cache(maxsize=None)
def is_present(stack):
    return bool(STACKS[stack][1]())


def need(condition, what):
    """Skip the test if something is missing, or in CI fail it."""
    if not condition:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"missing: {what} (see scripts/setup)")


def uses(stack):
    """Fail a test that uses a stack without its marker, so that the markers stay true."""
    assert current_markers & {stack, "slow"}, f"this test needs @pytest.mark.{stack}"
    need(is_present(stack), STACKS[stack][0])


def cached(path):
    if stack := _CACHED.get(path.partition("/")[0].partition("-")[0]):
        uses(stack)
    need((CACHE / path).exists(), path)
    return CACHE / path
