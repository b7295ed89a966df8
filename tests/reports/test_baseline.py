"""Baselines and allow rules."""

import json
import shutil

import pytest
from support import DATA, FORKGUARD, PYTHON

OLD = """\
import os, forkguard
from tools import archive
forkguard.mark_hazard()
def load():
    os.fork() or os._exit(0)
load()
archive.pack()
"""
ARCHIVE = "import subprocess\ndef pack():\n    subprocess.run(['true'])\n"


@pytest.fixture
def project(sandbox):
    sandbox.write("one/.git/HEAD", "")
    sandbox.write("one/src/tools/archive.py", ARCHIVE)
    return sandbox.write("one/src/train.py", OLD).parents[1]


def run_and_report(sandbox, project, *options):
    guard = [FORKGUARD, "run", "--assume", "efa", "--out", sandbox.out]
    assert sandbox.run(*guard, PYTHON, "src/train.py", cwd=project).returncode in (0, 125)
    return sandbox.run(FORKGUARD, "report", sandbox.out, *options, cwd=project)


def accepted(result):
    findings = json.loads(result.stdout)["findings"]
    return sorted((found["where"]["function"], found["accepted"] or "") for found in findings)


def test_only_new_findings_fail_wherever_the_lines_and_the_checkout_move(sandbox, project):
    assert run_and_report(sandbox, project).returncode == 1
    assert run_and_report(sandbox, project, "--write-baseline", "known.json").returncode == 0
    assert str(project) not in (project / "known.json").read_text()

    moved = project.rename(sandbox.directory / "another checkout")
    script, options = moved / "src/train.py", ["--baseline", "known.json", "--format", "json"]
    script.write_text("\n\n" + OLD.replace("os._exit(0)", "os._exit( 0 )  # the child"))
    result = run_and_report(sandbox, moved, *options)
    assert result.returncode == 0
    assert accepted(result) == [("load", "the baseline"), ("pack", "the baseline")]

    fork = "    os.fork() or os._exit(0)\n"
    script.write_text(OLD.replace(fork, fork * 2))
    result = run_and_report(sandbox, moved, *options)
    assert result.returncode == 1
    assert accepted(result) == [("load", ""), ("load", "the baseline"), ("pack", "the baseline")]


def test_records_of_a_checkout_that_is_elsewhere(sandbox, project):
    run_and_report(sandbox, project, "--write-baseline", sandbox.directory / "known.json")
    shutil.rmtree(project)
    sandbox.write("two/.git/HEAD", "")
    report = [FORKGUARD, "report", sandbox.out, "--baseline", "../known.json"]
    assert sandbox.run(*report, cwd=sandbox.directory / "two").returncode == 0


def test_stale_entries_are_listed_and_a_rewrite_keeps_reasons(sandbox, project):
    shutil.copy(DATA / "samples/baseline-format-1.json", project / "known.json")
    (project / "src/train.py").write_text(OLD.replace("archive.pack()", ""))
    result = run_and_report(sandbox, project, "--baseline", "known.json")
    assert result.returncode == 0
    assert "stale: The baseline's efa-fork-abort at src/tools/archive.py in pack" in result.stdout
    run_and_report(sandbox, project, "--write-baseline", "known.json")
    (entry,) = json.loads((project / "known.json").read_text())["findings"]
    assert entry["reason"] == "only on the login node"


def test_run_takes_the_baseline_from_the_project_file(sandbox, project):
    text = (DATA / "samples/baseline-format-1.json").read_text()
    (project / "known.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    command = [FORKGUARD, "run", "--assume", "efa", "--fail-on", "error", PYTHON, "train.py"]
    assert sandbox.run(*command, cwd=project / "src").returncode == 1
    (project / "pyproject.toml").write_text('[tool.forkguard]\nbaseline = "known.json"')
    assert sandbox.run(*command, cwd=project / "src").returncode == 0


@pytest.mark.parametrize(
    ("rule", "functions"),
    [
        ("tools", ["pack"]),
        ("tools.archive:pack", ["pack"]),
        ("tools.archive:unpack", []),
        (":lo*", ["load"]),
        ("subprocess", ["pack"]),
        ("train", ["load"]),
        ("tool", []),
    ],
)
def test_allow_rules(sandbox, project, rule, functions):
    (project / "pyproject.toml").write_text(f'[tool.forkguard]\nallow = ["{rule}"]')
    found = accepted(run_and_report(sandbox, project, "--format", "json"))
    assert len(found) == 2
    assert [function for function, reason in found if reason == f"the rule {rule}"] == functions


def test_a_failed_write_or_an_unseen_job_leaves_the_baseline_unchanged(sandbox, project):
    run_and_report(sandbox, project, "--write-baseline", "known.json")
    before = (project / "known.json").read_text()
    write = f"{FORKGUARD} report {sandbox.out} --write-baseline known.json"
    full = sandbox.run("sh", "-c", f"ulimit -f 0; {write}", cwd=project)
    assert full.returncode == 2
    assert "known.json: cannot write there" in full.stderr
    (project / "src/train.py").write_text("")
    unseen = run_and_report(sandbox, project, "--write-baseline", "known.json")
    assert unseen.returncode == 2
    assert [path.read_text() for path in project.glob("known*")] == [before]


def test_unreadable_baseline_is_kept_beside_the_new_one(sandbox, project):
    (project / "known.json").write_text("<<<<<<< ours")
    assert run_and_report(sandbox, project, "--write-baseline", "known.json").returncode == 0
    assert (project / "known.json.old").read_text() == "<<<<<<< ours"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("other", "", "known.json: cannot read the baseline: there is no such file"),
        ("known.json", "", "known.json: the baseline is not valid JSON"),
        ("known.json", '{"format": 1, "finding": []}', "did you mean findings?"),
        ("known.json", '{"format": 1, "findings": [3]}', "finding 1: 3 is no object"),
        (
            "known.json",
            '{"format": 1, "findings": [{"problem": "efa-abort", "file": "a"}]}',
            "did you mean efa-fork-abort?",
        ),
        ("pyproject.toml", "[tool.forkguard]\nallow = 3", "pyproject.toml: allow: 3 is no list"),
        ("pyproject.toml", "[tool.forkguard]\nallow = ['a/b.py']", "neither MODULE nor"),
        ("pyproject.toml", "[tool.forkguard]\nalow = []", "did you mean allow?"),
    ],
)
def test_broken_input(sandbox, name, text, cause):
    sandbox.write(name, text)
    sample = DATA / "samples/records-format-1"
    result = sandbox.run(FORKGUARD, "report", sample, "--baseline", "known.json")
    assert result.returncode == 2
    assert cause in result.stderr
