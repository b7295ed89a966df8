"""The shim reads Python's frames itself, so its tables are checked against each real version."""

import json
import subprocess
from pathlib import Path

import pytest
from support import DATA, IMPORTABLE, PYTHON, REPOSITORY, place, python, where
from support.pythons import HEADERS_ONLY_VERSIONS, OLD_PYTHON_VERSIONS, PYTHON_VERSIONS, each_python
from support.stacks import need

SIGNATURE = """
import _posixsubprocess, inspect
function = _posixsubprocess.fork_exec
print(",".join(inspect.signature(function).parameters) if function.__text_signature__ else "")
"""


def ask(version, code):
    return subprocess.check_output([python(version), "-c", code], text=True).strip()


@each_python(OLD_PYTHON_VERSIONS + PYTHON_VERSIONS + HEADERS_ONLY_VERSIONS)
def test_the_table_matches_the_headers(build, version):
    flags = []
    if version in HEADERS_ONLY_VERSIONS:  # A free-threaded build has the ordinary one's headers.
        version, flags = version.rstrip("t"), ["-DPy_GIL_DISABLED=1"]
    include = ask(version, "import sysconfig; print(sysconfig.get_path('include'))")
    need(Path(include, "Python.h").exists(), f"the headers of Python {version}")
    program = build(
        "print_python_layout.c",
        "layout",
        f"-isystem{include}",
        *flags,
        f"-iquote{REPOSITORY}/csrc",
    )
    *lines, parameters = subprocess.check_output([program], text=True).splitlines()
    rows = [line.split(maxsplit=2) for line in lines]
    assert len(rows) >= 14
    assert [f"{name} is {theirs}" for ours, theirs, name in rows if ours != theirs] == []
    assert ask(version, SIGNATURE) in (parameters, "")  # fork_exec has a signature from 3.12.


@each_python(OLD_PYTHON_VERSIONS + PYTHON_VERSIONS)
def test_the_stack_is_the_one_that_python_reports(sandbox, version):
    result = sandbox.guard(python(version), "-Wignore", DATA / "jobs/many_kinds_of_frame.py")
    assert result.returncode == 0
    expected = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(expected) >= 50
    assert [fork["python_stack"] for fork in sandbox.records("fork")] == expected


def test_the_users_line_is_found_under_10000_library_frames(sandbox):
    sandbox.write(
        "site-packages/torch/deep.py",
        "import os\ndef down(n):\n    return down(n - 1) if n else os.fork()\n",
    )
    job = sandbox.script("""
        sys.setrecursionlimit(20_000)
        sys.path.insert(0, os.path.abspath("site-packages/torch"))
        import deep
        reap(deep.down(10_000))  # blame
    """)
    sandbox.guard(PYTHON, job)
    (fork,) = sandbox.records("fork")
    assert where(fork) == place(job)
    assert len(fork["python_stack"]) + fork["omitted_python_frames"] == 10_002


@pytest.mark.pythons
def test_a_relative_script_name_survives_a_change_of_directory(sandbox):
    job = sandbox.script("os.chdir('/')\nreap(os.fork())  # blame")
    sandbox.guard(python("3.8"), "job.py")
    assert where(sandbox.records("fork")[0]) == place(job)


@pytest.mark.pythons
def test_a_relative_script_name_survives_a_change_of_directory_before_install(sandbox):
    install = f"import forkguard; forkguard.install(out={str(sandbox.out)!r})"
    job = sandbox.script(f"os.chdir('/')\n{install}\nreap(os.fork())  # blame")
    sandbox.run(python("3.8"), "job.py", env={**IMPORTABLE, "PWD": sandbox.directory})
    assert where(sandbox.records("fork")[0]) == place(job)


def test_a_project_directory_named_like_a_framework_is_still_the_users(sandbox):
    module = sandbox.script(
        "reap(os.fork())  # blame", "lib/python3-tools/forkguard/datasets/torch.py"
    )
    sandbox.guard(PYTHON, "-c", f"import runpy; runpy.run_path({str(module)!r})")
    assert where(sandbox.records("fork")[0]) == place(module)


def test_where_is_null_when_no_frame_is_the_users(sandbox):
    sandbox.script("reap(os.fork())", "site-packages/joblib/__main__.py")
    sandbox.write("site-packages/joblib/__init__.py", "")
    sandbox.guard(PYTHON, "-m", "joblib", env={"PYTHONPATH": sandbox.directory / "site-packages"})
    (fork,) = sandbox.records("fork")
    assert (fork["where"], fork["through"]) == (None, "runpy > import joblib > os.fork")
