"""A process that changes from root to another user goes on recording."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support import PACKAGE, Sandbox, place, where
from support.stacks import need

pytestmark = pytest.mark.root

USER, OTHER_USER = 61001, 61003
SYSTEM_PYTHON = "/usr/bin/python3"  # The tests' own Python may be in root's home.
SETPRIV = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]


@pytest.fixture
def sandbox():
    """Every user can read the jobs and a copy of the package. Only root can read the records."""
    need(os.path.exists(SYSTEM_PYTHON), SYSTEM_PYTHON)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        shutil.copytree(PACKAGE, f"{name}/forkguard")
        os.chmod(name, 0o755)
        box = Sandbox(Path(name))
        yield box
        box.close()
        for directory in user_directories(box):
            shutil.rmtree(directory)


def user_directories(sandbox):
    ids = {path.name.partition("+")[0] for path in sandbox.out.glob("*.jsonl")}
    return [path for run in ids for path in Path("/tmp").glob(f"forkguard-{run}-*")]


def guard(sandbox, *words):
    return sandbox.run(SYSTEM_PYTHON, "-m", "forkguard", "run", "--out", sandbox.out, *words)


@pytest.mark.parametrize(
    "call", ["setuid(U)", "seteuid(U)", "setreuid(U, U)", "setresuid(U, U, 0)"]
)
def test_a_dangerous_fork_after_the_change_fails_the_gate(sandbox, call):
    job = sandbox.script(f"""
        import forkguard
        for U in (None, {USER}):
            if U: os.{call}
            reap(os.fork())  # safe
        forkguard.mark_hazard()
        reap(os.fork())  # blame
    """)
    result = guard(sandbox, "--assume", "efa", "--fail-on", "warning", SYSTEM_PYTHON, job)
    assert result.returncode == 1 and "not kept" not in result.stderr
    assert where(sandbox.finding()) == place(job)
    assert [fork["count"] for fork in sandbox.report()["forks"]] == [2, 1]
    assert user_directories(sandbox) == [], "they have been moved"
    assert {(path.stat().st_uid, path.stat().st_mode & 0o77) for path in sandbox.out.iterdir()} == {
        (0, 0)
    }


def test_programs_started_as_the_new_user_are_recorded(sandbox):
    job = sandbox.script("reap(os.fork())  # blame")
    guard(sandbox, *SETPRIV, "sh", "-c", f"{SYSTEM_PYTHON} {job}; true")
    assert place(job) in [where(fork) for fork in sandbox.report()["forks"]]


def test_without_a_supervisor_the_report_reads_the_users_directory(sandbox):
    job = sandbox.script(f"""
        import forkguard; forkguard.install(out="records")
        os.setuid({USER})
        reap(os.fork())  # blame
    """)
    sandbox.run(SYSTEM_PYTHON, job)
    assert [where(fork) for fork in sandbox.report()["forks"]] == [place(job)]

    (directory,) = user_directories(sandbox)
    assert directory.stat().st_mode & 0o77 == 0
    os.chown(directory, OTHER_USER, -1)  # as if it was deleted, and another user recreated it
    report = sandbox.report()
    assert report["forks"] == [] and "changed its user" in report["blind"]
    assert f"it stands for {directory} on" in report["notes"][0]


def test_root_copies_nothing_that_the_user_links_to(sandbox):
    sandbox.write("secret", "root's own").chmod(0o600)
    job = sandbox.script(f"""
        os.setuid({USER})
        run = os.environ["FORKGUARD_RUN"]
        os.symlink(os.path.abspath("secret"), f"/tmp/forkguard-{{run}}-{USER}/{{run}}+a-1-1.jsonl")
    """)
    guard(sandbox, SYSTEM_PYTHON, job)
    assert not list(sandbox.out.glob("*+a-1-1*"))


def test_the_gate_fails_if_the_user_cannot_read_the_shim(sandbox):
    (sandbox.directory / "forkguard").chmod(0o700)
    script = f"{' '.join(SETPRIV)} {SYSTEM_PYTHON} -c pass; true"
    result = guard(sandbox, "--fail-on", "warning", "sh", "-c", script)
    assert result.returncode == 1
    assert "runs as a user who cannot read forkguard's files" in result.stderr
