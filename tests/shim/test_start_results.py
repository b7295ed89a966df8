"""What MPI_Init and horovod_init return to their callers, on fakes of different releases."""

import pytest
from support import PYTHON, place, python, where
from support.pythons import OLD_PYTHON_VERSIONS, PYTHON_VERSIONS, each_python

AS_A_RANK = {"PMIX_RANK": 0, "PMIX_NAMESPACE": "job"}


def start_twice(sandbox, build, library, call, interpreter=PYTHON, env=AS_A_RANK):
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
    result = sandbox.guard(interpreter, job, mode="raise", env=env)
    assert where(sandbox.finding()) == place(job)
    return result


@pytest.mark.parametrize(("library", "error"), [("libmpi.so.12", 15), ("libmpi_abi.so.0", 16)])
def test_refused_mpi_init_returns_the_librarys_own_err_other(sandbox, build, library, error):
    assert start_twice(sandbox, build, library, "MPI_Init").stdout == f"0\n{error}\n"


@each_python([OLD_PYTHON_VERSIONS[0], "3.11", PYTHON_VERSIONS[-1]])
def test_old_horovod_is_refused_by_an_exception(sandbox, build, version):
    result = start_twice(sandbox, build, "mpi_lib.so", "horovod_init", python(version))
    assert result.stdout == "started\n1\n"  # The wrapper returns 1 for the first start.
    assert "forkguard.HorovodStartRefused" in result.stderr


def test_a_second_start_under_gloo_gets_gloos_advice(sandbox, build):
    gloo = {"HOROVOD_CONTROLLER": "gloo", "HOROVOD_GLOO_RENDEZVOUS_PORT": 1, "HOROVOD_RANK": 0}
    start_twice(sandbox, build, "mpi_lib.so", "horovod_init", env=gloo)
    (record,) = sandbox.records("restart")
    conditions = {"refused", "second-start", "in-child", "readmits-all", "gloo"}
    assert set(record["conditions"]) == conditions
    assert "give children no HOROVOD variables" in sandbox.finding()["fixes"]
