"""The shim reads Python's frames by itself, so each release is held against the truth."""

import json
import subprocess

import pytest
from support import (
    DATA,
    IMPORTABLE,
    OLD_PYTHON_VERSIONS,
    PYTHON,
    PYTHON_VERSIONS,
    REPOSITORY,
    place,
    python,
    where,
)

each_python = pytest.mark.parametrize("version", OLD_PYTHON_VERSIONS + PYTHON_VERSIONS)


@pytest.mark.parametrize(
    ("version", "flags"),
    [
        *((version, ()) for version in OLD_PYTHON_VERSIONS + PYTHON_VERSIONS),
        ("3.15", ("-DPy_GIL_DISABLED=1",)),  # The free-threaded build has the same headers.
    ],
)
def test_the_table_matches_the_headers(build, version, flags):
    ask = [python(version), "-c", "import sysconfig; print(sysconfig.get_path('include'))"]
    include = subprocess.check_output(ask, text=True).strip()
    program = build(
        "print_python_layout.c",
        "layout",
        f"-isystem{include}",
        *flags,
        f"-iquote{REPOSITORY}/csrc",
    )
    rows = [line.split() for line in subprocess.check_output([program], text=True).splitlines()]
    assert len(rows) >= 14
    assert [row for row in rows if row[0] != row[1]] == []


@each_python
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


def test_a_relative_script_name_survives_a_change_of_directory(sandbox):
    job = sandbox.script("os.chdir('/')\nreap(os.fork())  # blame")
    sandbox.guard(python("3.8"), "job.py")
    assert where(sandbox.records("fork")[0]) == place(job)


def test_so_it_does_when_install_comes_after_the_change(sandbox):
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
