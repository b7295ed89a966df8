"""Python 3.6 and 3.7 cannot run our Python code. The shim alone guards them."""

import pytest
from support import LIBRARY_TEXT, line_of, place, python, where
from support.pythons import OLD_PYTHON_VERSIONS, each_python

pytestmark = each_python(OLD_PYTHON_VERSIONS)

HEALTHY_JOB = """
    import multiprocessing, subprocess, sitecustomize
    try:
        import forkguard
    except ImportError:
        print("optional")
    with multiprocessing.Pool(2) as pool:
        print(pool.map(abs, [-1, -2]), subprocess.getoutput("echo shell"), sitecustomize.OWNER)
    reap(os.fork())  # blame
    sys.exit(3)
"""


@pytest.mark.parametrize(
    "option",
    [
        *(f"--mode={mode}" for mode in ("log", "raise", "abort", "spawn", "fix")),
        "--stall-after=600",
        "--workers=server",
        "--assume=efa",
    ],
)
def test_the_job_runs_unharmed(sandbox, version, option):
    job = sandbox.script(HEALTHY_JOB)
    own = sandbox.write("own/sitecustomize.py", "OWNER = 'job'").parent
    guard = sandbox.guarded_with(option)
    result = sandbox.run(*guard, python(version), job, env={"PYTHONPATH": own})
    assert (result.returncode, result.stdout) == (3, "optional\n[1, 2] shell job\n")
    assert result.stderr == "" or option == "--assume=efa"  # which says that no fabric started
    assert "Traceback" not in result.stderr
    assert place(job) in map(where, sandbox.records("fork"))


@pytest.mark.parametrize("call", ["reap(os.fork())", "subprocess.run(['true'])"])
def test_the_real_abort_is_reported_with_its_line(sandbox, efa, version, call):
    job = sandbox.script(f"import subprocess\nstart_fabric()\n{call}  # blame")
    plain = sandbox.run(*efa, python(version), job)
    assert plain.returncode != 0
    assert LIBRARY_TEXT in plain.stderr

    result = sandbox.guard(python(version), job, stack=efa)
    assert f"job.py:{line_of(job)} in <module>" in result.stderr.partition(LIBRARY_TEXT)[0]
    assert where(sandbox.finding()) == place(job)

    assert sandbox.guard(python(version), job, mode="fix", stack=efa).returncode == 0


def test_a_refusal_is_an_oserror(sandbox, efa, version):
    job = sandbox.script("""
        start_fabric()
        try:
            os.fork()  # blame
        except OSError:
            print("refused")
    """)
    assert sandbox.guard(python(version), job, mode="raise", stack=efa).stdout == "refused\n"
    assert where(sandbox.finding()) == place(job)


def test_spawn_mode_says_why_it_cannot_help(sandbox, efa, version):
    job = sandbox.script("import subprocess\nstart_fabric()\nsubprocess.run(['true'])")
    result = sandbox.guard(python(version), job, mode="spawn", stack=efa)
    assert "that needs Python 3.8 or newer" in result.stderr
