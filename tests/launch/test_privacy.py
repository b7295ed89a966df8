"""Another user cannot read, redirect or plant records. Root switches uids to act as each user."""

import os
import re
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from support import DATA, FORKGUARD, PACKAGE, PYTHON, Sandbox, wait_until
from support.stacks import need

from forkguard.launch import environment

OWNER, COLLEAGUE, OTHER_USER, TEAM = 61001, 61002, 61003, 61000
FAILING_RUN = DATA / "samples/records-format-1"
RUN = "job-0123456789ab"
FORKS = "import os; os.fork() or os._exit(0); os.wait(); print('finished')"
SYSTEM_PYTHON = "/usr/bin/python3"  # Ours may lie in root's home.


@pytest.fixture
def shared(sandbox):
    """A directory like /tmp."""
    return make_directory(sandbox.directory / "shared", 0, 0o1777)


@pytest.fixture(scope="module")
def public():
    """A place that every user can reach, with a copy of the package."""
    need(os.path.exists(SYSTEM_PYTHON), SYSTEM_PYTHON)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        shutil.copytree(PACKAGE, f"{name}/forkguard")
        for path in (Path(name), *Path(name).rglob("*")):
            path.chmod(0o755)
        yield Path(name)


@pytest.fixture
def as_user(public):
    sandbox = Sandbox(public)

    def run(uid, *words, program=(SYSTEM_PYTHON, "-m", "forkguard"), **env):
        home = public / f"home-{uid}"
        if not home.exists():
            make_directory(home, uid, 0o700)
        groups = [] if uid == OTHER_USER else [TEAM]
        identity = [f"--reuid={uid}", f"--regid={uid}", f"--groups={(groups or [uid])[0]}"]
        env = {"HOME": home, "XDG_STATE_HOME": home, **env}
        return sandbox.run("setpriv", *identity, *program, *words, env=env)

    yield run
    sandbox.close()


def make_directory(path, uid, mode, gid=None):
    path.mkdir(parents=True)
    os.chown(path, uid, uid if gid is None else gid)
    path.chmod(mode)
    return path


def change_owner(path, uid=OTHER_USER):
    for each in (path, *(path.rglob("*") if path.is_dir() and not path.is_symlink() else ())):
        os.chown(each, uid, uid, follow_symlinks=False)
    return path


def link(path, target):
    path.symlink_to(target)
    return change_owner(path)


def plant_run(out, uid=OTHER_USER):
    for sample in FAILING_RUN.iterdir():
        change_owner(Path(shutil.copy(sample, out)), uid)


def plant_path(planted, shared):
    """Let another user plant something in `shared`. Return an --out that leads to it."""
    out, target = shared / "out", make_directory(shared / "target", 0, 0o700)
    if planted in ("made first", "made first, closed"):
        make_directory(out, OTHER_USER, 0o777 if planted == "made first" else 0o755)
    elif planted == "parent":
        return make_directory(out, OTHER_USER, 0o755) / "deeper/records"
    elif planted == "link":
        link(out, target)
    elif planted == "file":
        out.touch()
        change_owner(out)
    elif planted == "behind our own link":
        out.symlink_to(link(shared / "theirs", target))
    else:
        link(make_directory(out, 0, 0o1777) / planted, target)
    return out


PLANTED_PATHS = ["made first", "made first, closed", "parent", "link"]


@pytest.mark.root
@pytest.mark.parametrize(
    "planted", [*PLANTED_PATHS, "file", "behind our own link", ".live", ".turns"]
)
def test_records_are_not_written_to_another_users_directory(sandbox, shared, planted):
    out = plant_path(planted, shared)
    before = set(shared.rglob("*"))
    rank = {"RANK": 0, "WORLD_SIZE": 1} if planted == ".turns" else {}
    result = sandbox.run(
        FORKGUARD, "run", "-q", "--watch", "--out", out, PYTHON, "-c", FORKS, env=rank
    )
    assert (result.returncode, result.stdout) == (0, "finished\n")
    (line,) = result.stderr.splitlines()
    assert f"belongs to another user (uid {OTHER_USER}). They go to {sandbox.default_runs}/" in line
    assert set(shared.rglob("*")) == before
    assert len(sandbox.report("--all")["forks"]) == 1


@pytest.mark.root
@pytest.mark.parametrize("planted", PLANTED_PATHS)
def test_the_shim_refuses_by_itself_as_on_another_host(sandbox, shared, planted):
    out = plant_path(planted, shared)
    before = set(shared.rglob("*"))
    env = {"LD_PRELOAD": PACKAGE / "libforkguard.so", "FORKGUARD_OUT": out, "FORKGUARD_RUN": RUN}
    env.update(FORKGUARD_WATCH=1, FORKGUARD_ORIGIN="elsewhere")
    result = sandbox.run(PYTHON, "-c", f"{FORKS}; os.execve('/bin/true', ['true'], {{}})", env=env)
    assert (result.returncode, result.stdout) == (0, "finished\n")
    assert set(shared.rglob("*")) == before


@pytest.mark.root
def test_a_diagnosis_says_why_it_was_not_kept(sandbox, shared, efa):
    out = plant_path("made first", shared)
    job = sandbox.script("start_fabric(); reap(os.fork())")
    preload = [f"LD_PRELOAD={PACKAGE}/libforkguard.so", f"FORKGUARD_OUT={out}"]
    result = sandbox.run(*efa, "env", *preload, PYTHON, job)
    assert f"not kept in {out}: it belongs to another user" in result.stderr
    assert not list(out.iterdir())


@pytest.mark.root
def test_install_refuses_too(sandbox, shared):
    out = plant_path("made first", shared)
    result = sandbox.run(PYTHON, "-c", f"import forkguard; forkguard.install(out='{out}'); {FORKS}")
    assert (result.stdout, result.stderr.count("another user")) == ("finished\n", 1)
    assert not list(out.iterdir())


@pytest.mark.root
def test_another_users_state_directory_is_neither_written_nor_read(sandbox, shared):
    theirs = make_directory(shared / "forkguard/runs" / RUN, OTHER_USER, 0o777)
    plant_run(theirs)
    before = set(change_owner(shared / "forkguard").rglob("*"))
    env = {"XDG_STATE_HOME": shared, "TMPDIR": sandbox.directory}
    result = sandbox.run(FORKGUARD, "run", PYTHON, "-c", FORKS, env=env)
    assert (result.stdout, result.stderr.count("another user")) == ("finished\n", 1)
    assert set((shared / "forkguard").rglob("*")) == before
    assert sandbox.run(FORKGUARD, "report", env=env).returncode == 2


@pytest.mark.root
def test_a_gate_does_not_read_the_directory_that_its_run_refused(sandbox, shared):
    out = plant_path("made first", shared)
    plant_run(out)
    assert sandbox.report(out)["findings"]  # on purpose
    sandbox.run(FORKGUARD, "run", "--out", out, "true")
    result = sandbox.run(FORKGUARD, "report", out)
    assert result.returncode == 2
    assert f"your run is in {sandbox.default_runs}" in result.stderr


@pytest.mark.root
def test_planted_records_neither_fail_nor_pass_a_gate(sandbox, shared):
    plant_run(shared)
    assert sandbox.run(FORKGUARD, "report", "--fail-on", "never", shared).returncode == 2
    change_owner(Path(shutil.copy(os.devnull, shared / "node7-1-1.lost")))
    sandbox.run(FORKGUARD, "run", "--out", shared, "true")
    assert sandbox.run(FORKGUARD, "report", "--all", shared).returncode == 0
    (note,) = sandbox.report("--all", shared)["notes"]
    assert "4 record files" in note and "another user's" in note


@pytest.mark.root
@pytest.mark.parametrize("uid, status", [(0, 124), (OTHER_USER, 0)])
def test_only_our_own_control_file_ends_a_job(sandbox, shared, uid, status):
    shared.chmod(0o777)  # With no sticky bit, another user can swap what we have made.
    waits = f"import sys, time; sys.stdin.readline(); time.sleep({600 if status else 1})"
    guard = ["run", "--out", shared, "--stall-after", 0.5, "--kill-on-stall"]
    job = sandbox.start(FORKGUARD, *guard, PYTHON, "-c", waits)
    wait_until(lambda: list(shared.glob(".live/*/supervisor")) and list(shared.glob("*.jsonl")))
    (live,) = shared.glob(".live/*")
    announcement = shared / "announcement"
    announcement.write_text("format: 1\nstall: 1\nphase: 2\nrank: 0\nwaited: 1000\nlaunch: 0\n")
    change_owner(announcement, uid).rename(live / "announcement")
    job.communicate("\n", timeout=60)
    assert job.returncode == status


@pytest.mark.root
def test_a_swapped_record_file_gets_no_records(sandbox, shared):
    shared.chmod(0o777)
    waits = f"input(); {FORKS}"
    job = sandbox.start(FORKGUARD, "run", "--out", shared, PYTHON, "-c", waits)
    wait_until(lambda: any(path.stat().st_size for path in shared.glob("*.jsonl")))
    (ours,) = shared.glob("*.jsonl")
    ours.unlink()
    ours.touch()
    change_owner(ours)
    job.communicate("\n", timeout=60)
    assert ours.read_bytes() == b""
    assert len(sandbox.report(shared)["forks"]) == 1


@pytest.mark.root
@pytest.mark.parametrize("planted", PLANTED_PATHS)
def test_the_link_for_ld_preload_is_never_in_another_users_directory(shared, planted):
    directory = plant_path(planted, shared)
    before = set(shared.rglob("*"))
    with pytest.raises(PermissionError):
        environment._make_link(str(directory), "/a b")
    assert set(shared.rglob("*")) == before
    assert os.readlink(environment._make_link(str(shared / "ours"), "/a b")) == "/a b"


@pytest.mark.root
def test_another_user_can_read_nothing_whatever_the_umask(public, as_user):
    out = make_directory(public / "open", 0, 0o1777)
    careless = ["sh", "-c", 'umask 0; exec "$@"', "sh", SYSTEM_PYTHON, "-m", "forkguard"]
    job = ["run", "--watch", "--out", out, SYSTEM_PYTHON, "-c", FORKS]
    assert as_user(OWNER, *job, program=careless, RANK=0, WORLD_SIZE=1).returncode == 0
    assert {".turns", ".live"} < {path.name for path in out.iterdir()}
    assert not [path for path in out.iterdir() if stat.S_IMODE(path.stat().st_mode) & 0o077]
    assert as_user(OTHER_USER, "report", out).returncode == 2
    assert as_user(OWNER, "report", out).returncode == 0


@pytest.mark.root
def test_a_group_shares_a_project_directory(sandbox, public, as_user):
    out = make_directory(
        make_directory(public / "scratch", 0, 0o1777) / "project", 61009, 0o2770, TEAM
    )
    for uid in (OWNER, COLLEAGUE):
        job = ["run", "--watch", "--out", out, SYSTEM_PYTHON, "-c", FORKS]
        result = as_user(uid, *job, RANK=0, WORLD_SIZE=1)
        assert (result.stdout, result.stderr) == ("finished\n", "")
    assert {path.stat().st_uid for path in out.glob(".live/*/announcement")} == {OWNER, COLLEAGUE}
    assert sandbox.report("--all", out)["forks"][0]["count"] == 2  # Root reads both.


@pytest.mark.root
def test_a_colleague_and_root_read_a_run_on_purpose(sandbox, public, as_user):
    out = make_directory(make_directory(public / "tmp", 0, 0o1777) / "run", OWNER, 0o755)
    plant_run(out, OWNER)
    assert sandbox.report(out)["findings"]
    result = as_user(COLLEAGUE, "report", out)
    assert result.returncode == 1 and "efa-fork-abort" in result.stdout


@pytest.mark.parametrize("way", ["run id", "link"])
def test_records_cannot_make_stacks_write_elsewhere(sandbox, way):
    target = sandbox.directory / "target"
    target.mkdir()
    sandbox.out.mkdir()
    for sample in DATA.glob("samples/records-format-1-stall/*"):
        lines = [line for line in sample.read_text().splitlines(True) if '"exit"' not in line[:20]]
        text = "".join(lines)
        text = re.sub('"run":"[^"]*"', f'"run":"{target}"', text) if way == "run id" else text
        (sandbox.out / sample.name).write_text(text)
    if way == "link":
        (sandbox.out / ".live").symlink_to(target)
    result = sandbox.run(FORKGUARD, "stacks", sandbox.out)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert not list(target.iterdir())


def test_nothing_that_records_hold_or_name_is_run_or_loaded(sandbox):
    ran = sandbox.directory / "ran"
    source = sandbox.write(
        "marker.c",
        f"""#include <fcntl.h>
        __attribute__((constructor)) static void spring(void) {{ creat("{ran}", 0600); }}""",
    )
    library = sandbox.out / "libstdc++.so.6"
    script = sandbox.write("records/json.py", f"open('{ran}', 'w')")
    sandbox.run("cc", "-g", "-shared", "-fPIC", source, "-o", library)
    sandbox.run("/bin/true", env={"LD_PRELOAD": library})
    ran.unlink()  # This shows that loading the library leaves a trace.
    os.utime(library, (0, 0))
    for number, sample in enumerate(sorted(FAILING_RUN.iterdir())):
        text = re.sub('"(library|path|program)":"[^"]*"', rf'"\1":"{library}"', sample.read_text())
        text = re.sub('"file":"[^"]*"', f'"file":"{script}"', text)
        text = re.sub('"symbol":"[^"]*"', '"symbol":"_Z1fv"', text)
        if number == 2:  # Only then is a library searched for a line.
            text = re.sub(r'"python_stack":\[.*?\]', '"python_stack":[]', text)
            text = re.sub(r'"where":\{.*?\}', '"where":null', text)
        (sandbox.out / sample.name).write_text(text)
    for format_name in ("text", "html", "sarif"):
        result = sandbox.run(
            FORKGUARD, "report", ".", "-v", "--format", format_name, cwd=sandbox.out
        )
        assert result.returncode == 1
    assert not ran.exists()
