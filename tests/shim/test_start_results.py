"""What MPI_Init and horovod_init give their callers, on stand-ins for releases that differ."""

import pytest
from support import PYTHON, place, python, where

AS_A_RANK = {"PMIX_RANK": 0, "PMIX_NAMESPACE": "job"}


def start_twice(sandbox, build, library, call, interpreter=PYTHON):
    """The second start is in a child, and is refused."""
    path = build("fake_starts.c", library, "-shared", "-fPIC")
    job = sandbox.script(f"""
        import subprocess, threading
        def start():
            print(ctypes.CDLL({str(path)!r}).{call}(None, 0))  # blame
        if sys.argv[1:]:
            threading.Thread(target=start).start()
        else:
            start()
            subprocess.run([sys.executable, __file__, "child"])
    """)
    result = sandbox.guard(interpreter, job, mode="raise", env=AS_A_RANK)
    assert where(sandbox.finding()) == place(job)
    return result


@pytest.mark.parametrize(("library", "error"), [("libmpi.so.12", 15), ("libmpi_abi.so.0", 16)])
def test_refused_mpi_init_returns_the_librarys_own_err_other(sandbox, build, library, error):
    assert start_twice(sandbox, build, library, "MPI_Init").stdout == f"0\n{error}\n"


@pytest.mark.parametrize("version", ["3.6", "3.11", "3.15"])
def test_old_horovod_is_refused_by_an_exception(sandbox, build, version):
    result = start_twice(sandbox, build, "mpi_lib.so", "horovod_init", python(version))
    assert result.stdout == "started\n1\n"  # The 1 is ours: its start counts as a success.
    assert "forkguard.HorovodStartRefused" in result.stderr
