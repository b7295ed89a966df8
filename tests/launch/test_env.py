import json
import os
import shlex

import pytest
from support import FORKGUARD, JOBS, LIBRARY_TEXT, PYTHON, place, where

JOB = JOBS / "bare_fork_job.py"
REPORT = "forkguard report --format json"
HOSTILE = [
    "a b'c\"d $(touch ran) `touch ran` \\ ;*=#",
    "<script>]]>::error::\x1b[31m é",
    "a\nEND\nexport PLANTED=1\nPLANTED=1\n",
    os.fsdecode(b"\xff\xfe"),
]


def shell(sandbox, script, *arguments, program="bash", stack=(), **options):
    return sandbox.run(*stack, program, "-c", script, "sh", *arguments, **options)


@pytest.mark.parametrize("program", ["sh", "bash"])
def test_later_commands_are_guarded_into_one_run(sandbox, efa, program):
    assert LIBRARY_TEXT in sandbox.run(*efa, PYTHON, JOB).stderr
    script = f'eval "$(forkguard env --mode fix)"; python "$1" >&2 && python "$1" >&2 && {REPORT}'
    result = shell(sandbox, script, JOB, program=program, stack=efa)
    assert result.stderr.count("the child exited with 7") == 2
    (fork,) = json.loads(result.stdout)["forks"]
    assert (where(fork), fork["count"]) == (place(JOB), 2)


def test_a_second_evaluation_changes_nothing(sandbox):
    sandbox.write("pyproject.toml", "[tool.forkguard]\nstall-after = 30")
    script = 'eval "$(forkguard env --mode raise)"; export -p; echo ---; '
    theirs = {"LD_PRELOAD": "libm.so.6", "PYTHONPATH": "/mine"}
    first, second, _ = shell(sandbox, script * 2, env=theirs).stdout.split("---\n")
    assert first == second
    assert 'LD_PRELOAD="libm.so.6:/' in first
    assert 'PYTHONPATH="/mine"' in first


def test_forkguards_own_commands_are_not_recorded(sandbox):
    script = """eval "$(forkguard env --out records)"
        forkguard env; python -m forkguard --version; forkguard bundle fg; fg/bin/forkguard env
        forkguard doctor; forkguard report"""
    result = shell(sandbox, script)
    assert result.returncode == 2
    assert "no guarded process wrote there" in result.stderr
    assert not list(sandbox.out.iterdir())


def test_an_empty_run_is_reported_rather_than_an_earlier_one(sandbox):
    sandbox.guard(PYTHON, "-c", "pass")
    result = shell(sandbox, f'eval "$(forkguard env --out records)"; {REPORT}')
    assert result.returncode == 1
    assert json.loads(result.stdout)["coverage"]["processes"] == 0


def test_a_project_outranks_what_came_from_a_file_but_not_a_flag(sandbox):
    sandbox.write("pyproject.toml", '[tool.forkguard]\nmode = "abort"')
    sandbox.write("inner/pyproject.toml", '[tool.forkguard]\nmode = "raise"')
    script = 'eval "$(forkguard env $1)"; cd inner; forkguard run -q printenv FORKGUARD_MODE'
    assert shell(sandbox, script).stdout == "raise\n"
    assert shell(sandbox, script, "--mode=log").stdout == "log\n"


def test_fail_on_reaches_the_report(sandbox, efa):
    script = 'eval "$(forkguard env --mode raise $2)"; python "$1"; forkguard report'
    assert shell(sandbox, script, JOB, stack=efa).returncode == 1
    assert shell(sandbox, script, JOB, "--fail-on=never", stack=efa).returncode == 0


def test_disable_turns_it_off(sandbox):
    result = sandbox.run(FORKGUARD, "env", env={"FORKGUARD_DISABLE": 1})
    assert (result.returncode, result.stdout) == (0, "")
    probe = shlex.quote("import sys; print('forkguard' in sys.modules)")
    script = f'eval "$(forkguard env --workers server)"; FORKGUARD_DISABLE=$1 python -c {probe}'
    assert [shell(sandbox, script, off).stdout for off in "01"] == ["True\n", "False\n"]


def test_a_bad_setting_prints_nothing_to_evaluate(sandbox):
    result = sandbox.run(FORKGUARD, "env", "--mode", "rase")
    assert (result.returncode, result.stdout) == (2, "")
    assert "did you mean raise?" in result.stderr


@pytest.mark.parametrize("name", HOSTILE)
def test_a_path_stays_text_in_a_shell(sandbox, name):
    script = 'eval "$(forkguard env --out "$1")"; python -c pass; printenv PLANTED'
    assert shell(sandbox, script, name, program="sh").stdout == ""
    assert os.listdir(sandbox.directory) == [name]
    assert list((sandbox.directory / name).glob("*.jsonl"))


def read_as_github_does(text):
    variables, lines = {}, iter(text.split("\n")[:-1])
    for line in lines:
        name, equals, value = line.partition("=")
        if "<<" in name or not equals:
            name, delimiter = line.split("<<")
            value = "\n".join(iter(lines.__next__, delimiter))
        variables[name] = value
    return variables


@pytest.mark.parametrize("name", HOSTILE[:3])
def test_the_github_format_guards_a_later_step(sandbox, name):
    lines = sandbox.run(FORKGUARD, "env", "--format", "github", "--out", name).stdout
    variables = read_as_github_does(lines)
    assert "PLANTED" not in variables
    sandbox.run(PYTHON, "-c", "pass", env=variables)
    assert sandbox.report(name)["coverage"]["processes"] == 1


@pytest.mark.parametrize(
    ("form", "name", "cause"),
    [("github", HOSTILE[3], "is not UTF-8"), ("slurm", HOSTILE[2], "holds a newline")],
)
def test_what_a_format_cannot_hold_is_refused(sandbox, form, name, cause):
    result = sandbox.run(FORKGUARD, "env", "--format", form, "--out", name)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize("flag", ["", "--per-job"])
def test_an_earlier_commands_finding_fails_no_later_run(sandbox, flag):
    job = sandbox.script("import forkguard; forkguard.mark_hazard(); reap(os.fork())")
    script = f"""eval "$(forkguard env {flag})"
        forkguard run -q --fail-on error --assume efa python {job}; echo $?
        forkguard run -q --fail-on error python -c pass; echo $?"""
    assert sandbox.run("sh", "-c", script).stdout == "1\n0\n"
