"""The pattern in `out`, keep-days and keep-size."""

import getpass
import json
import os
import time

import pytest
from support import FORKGUARD, PYTHON

USER = getpass.getuser()
FORKS = "import forkguard, os; forkguard.mark_hazard(); os.fork() or os._exit(0)"
LAYOUTS = {"state": [], "flat": ["--out", "site/%u"], "by job": ["--out", "site/%u/%j"]}


@pytest.fixture(params=LAYOUTS)
def out(request):
    return LAYOUTS[request.param]


def run(sandbox, job, *words, **variables):
    result = sandbox.run(FORKGUARD, "run", *words, env={"SLURM_JOB_ID": job, **variables})
    assert result.returncode == 0


def age(sandbox, job, days):
    (marker,) = sandbox.directory.rglob(f".job-{job}+*")
    moment = time.time() - days * 86400
    for path in marker.parent.glob(f"*{marker.name.partition('+')[2]}*"):
        os.utime(path, (moment, moment))


def old_job(sandbox, out, job, days, has_finding=False):
    run(sandbox, job, *out, *(["--assume=efa", PYTHON, "-c", FORKS] if has_finding else ["true"]))
    age(sandbox, job, days)


def kept(sandbox):
    runs = json.loads(sandbox.run(FORKGUARD, "runs", "--format=json", "site", "state").stdout)[
        "runs"
    ]
    return sorted(int(job) for run in runs for job in run["jobs"])


@pytest.fixture(autouse=True)
def places(sandbox):
    (sandbox.directory / "site").mkdir()
    (sandbox.directory / "state").mkdir()
    sandbox.default_runs.mkdir(parents=True)


def test_the_pattern_takes_the_user_the_job_and_variables_as_text(sandbox):
    run(sandbox, 7, "--out", "site/%u/%j/$PART%%u%2F", "true", PART="%j$HOME")
    (directory,) = {path.parent for path in sandbox.directory.rglob("*.jsonl")}
    assert directory == sandbox.directory / f"site/{USER}/7/%j$HOME%u%2F"
    assert (sandbox.directory / "site" / USER).stat().st_mode & 0o777 == 0o700


def test_an_expanded_directory_is_not_expanded_again(sandbox):
    run(sandbox, 7, "--out", "site/%%j", FORKGUARD, "run", "true")
    assert [path.name for path in (sandbox.directory / "site").iterdir()] == ["%j"]


def test_a_bare_report_reads_the_last_jobs_directory(sandbox):
    sandbox.environment["FORKGUARD_OUT"] = "site/%j"
    run(sandbox, 1, "true"), run(sandbox, 2, "true")
    assert sandbox.report("-v")["run"]["jobs"] == ["2"]
    assert sandbox.report("--job", 1)["run"]["jobs"] == ["1"]


def test_a_run_with_a_finding_stays_three_times_as_long(sandbox, out):
    for job, days, has_finding in (1, 6, False), (2, 8, False), (3, 20, True), (4, 22, True):
        old_job(sandbox, out, job, days, has_finding)
    run(sandbox, 5, *out, "--keep-days", 7, "true")
    assert kept(sandbox) == [1, 3, 5]
    assert (
        len(list(sandbox.directory.rglob(".job-*")))
        == len(list(sandbox.directory.rglob(".summary-*")))
        == 3
    )
    assert not (sandbox.directory / f"site/{USER}/2").exists()


def test_above_the_size_the_oldest_go_and_findings_last(sandbox, out):
    for job in range(1, 5):
        old_job(sandbox, out, job, 5 - job, has_finding=job == 1)
    size = sum(path.stat().st_size for path in sandbox.directory.rglob("*.jsonl"))
    run(sandbox, 5, *out, "--keep-size", f"{(size - 100) / 1024:.3f}K", "true")
    assert kept(sandbox) == [1, 3, 4, 5]
    run(sandbox, 6, *out, "--keep-size", "0.1K", "true")
    assert kept(sandbox) == [6]


def test_a_run_that_may_be_going_stays(sandbox, out):
    waits = [FORKGUARD, "run", *out, PYTHON, "-c", "print(flush=True); input()"]
    sandbox.start(*waits, env={"SLURM_JOB_ID": 1}).stdout.readline()
    run(sandbox, 2, *out, PYTHON, "-c", "pass", RANK=0)
    (marker,) = sandbox.directory.rglob(".job-2+*")
    (file,) = marker.parent.glob(f"{marker.name.partition('+')[2]}+*.jsonl")
    file.with_name(file.name.replace("+", "+another-")).write_text(file.read_text().splitlines()[0])
    file.unlink()
    age(sandbox, 1, 100), age(sandbox, 2, 80)
    run(sandbox, 3, *out, "--keep-days", 1, "--keep-size", "0.1K", "true")
    assert kept(sandbox) == [1, 2, 3]


def test_only_what_the_pattern_made_is_removed(sandbox):
    old_job(sandbox, ["--out", "site/mine"], 1, 9)
    old_job(sandbox, ["--out", "site/%j"], 2, 9)
    notes = sandbox.write("site/2/notes.txt", "")
    run(sandbox, 3, "--out", "site/%j", "--keep-days", 1, "true")
    assert (kept(sandbox), notes.exists()) == ([1, 3], True)


def test_the_jobs_own_files_stay_whatever_their_names(sandbox):
    names = ["metrics-2026-09.jsonl", "tokens-1-2.count", "a+shard-1-8.jsonl"]
    files = [sandbox.write(f"site/{name}", '{"type":"job","role":"x"}') for name in names]
    for path in files:
        os.utime(path, (0, 0))
    run(sandbox, 1, "--out", "site", "--keep-days", 1, "--keep-size", "0.01K", "true")
    assert all(path.exists() for path in files)


def test_a_run_that_env_began_stays_although_its_commands_have_ended(sandbox, out):
    script = 'eval "$(forkguard env "$@")"; bash -c "ls; true"; forkguard run true'
    sandbox.run("sh", "-c", script, "sh", *out, env={"SLURM_JOB_ID": 1})
    age(sandbox, 1, 9)
    run(sandbox, 2, *out, "--keep-days", 1, "true")
    assert kept(sandbox) == [1, 2]


def test_a_batch_scripts_end_is_its_runs(sandbox, out):
    script = 'eval "$(forkguard env "$@")"; SLURM_TASK_PID=$$ exec bash -c "RANK=0 /bin/true; :"'
    sandbox.run("sh", "-c", script, "sh", *out, env={"SLURM_JOB_ID": 1})
    for path in list(sandbox.directory.rglob("*.jsonl")):
        path.rename(path.with_name(path.name.replace("+", "+another-")))
    age(sandbox, 1, 9)
    run(sandbox, 2, *out, "--keep-days", 1, "true")
    assert kept(sandbox) == [2]


def test_a_limit_does_not_reach_a_directory_that_outranks_it(sandbox):
    old_job(sandbox, ["--out", "site"], 1, 9)
    run(sandbox, 2, "--out", "site", "true", FORKGUARD_KEEP_DAYS=1)
    assert kept(sandbox) == [1, 2]


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("days", v) for v in ("0", "-1", "nan", "7d", "")),
        *(("size", v) for v in ("5", "0G", "2X")),
    ],
)
def test_a_bad_limit_is_refused(sandbox, flag, value):
    result = sandbox.run(FORKGUARD, "run", f"--keep-{flag}={value}", "true")
    assert (result.returncode, f"--keep-{flag}: {value!r} is no" in result.stderr) == (125, True)
