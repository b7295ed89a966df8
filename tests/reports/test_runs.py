"""`forkguard runs`, and --job and --run of `report` and `stacks`."""

import getpass
import json
import shutil

import pytest
from support import DATA, FORKGUARD, PYTHON, place, validate, wait_until, where

FORKS = "import forkguard; forkguard.mark_hazard()\nreap(os.fork())  # blame\n"
SAMPLES = DATA / "samples"


def listed(sandbox, *words, **options):
    result = sandbox.run(FORKGUARD, "runs", "--format", "json", *words, **options)
    assert (result.returncode, result.stderr) == (0, "")
    validate(document := json.loads(result.stdout), "runs")
    return document


def jobs(sandbox, *words, **options):
    return [job for run in listed(sandbox, *words, **options)["runs"] for job in run["jobs"]]


def as_job(sandbox, job, *words, **variables):
    return sandbox.run(FORKGUARD, "run", *words, env={"SLURM_JOB_ID": job, **variables})


@pytest.fixture
def history(sandbox):
    job = sandbox.script(FORKS, "train.py")
    as_job(sandbox, 1, "--assume=efa", PYTHON, "-uX", "dev", job)
    as_job(sandbox, 11, "sh", "-c", "exit 3")
    as_job(sandbox, 12, "-q", PYTHON, "-c", "'secret'")
    as_job(sandbox, 13, "--assume=efa", PYTHON, "-m", "train")
    return job


def test_each_run_has_its_row_and_the_findings_are_summed(sandbox, history):
    document = listed(sandbox)
    rows = [(r["jobs"], r["program"][:6], r["ended"], len(r["findings"])) for r in document["runs"]]
    assert rows == [
        (["1"], "train.", "succeeded", 1),
        (["11"], rows[1][1], "rank-exited-early", 0),
        (["12"], "python", "succeeded", 0),
        (["13"], "train", "succeeded", 1),
    ]
    (problem,) = document["problems"]
    assert (where(problem), problem["runs"], problem["users"]) == (
        place(history),
        2,
        [getpass.getuser()],
    )
    text = sandbox.run(FORKGUARD, "runs").stdout
    assert "efa-fork-abort  train.py:" in text
    assert text.endswith("4 runs, 2 with findings.\n")
    assert "secret" not in text + "".join(
        p.read_text() for p in sandbox.default_runs.glob("*/*.jsonl")
    )
    assert "STARTED" not in sandbox.run(FORKGUARD, "runs", "--sum").stdout


def test_an_accepted_finding_is_marked_and_not_summed(sandbox):
    as_job(sandbox, 1, "--assume=efa", "--allow=job", PYTHON, sandbox.script(FORKS))
    document = listed(sandbox)
    assert (document["runs"][0]["findings"][0]["accepted"], document["problems"]) == (
        "the rule job",
        [],
    )


@pytest.mark.parametrize(
    ("script", "ended"), [("exec python -c pass", "succeeded"), ("exit 3", "rank-exited-early")]
)
def test_a_batch_script_that_starts_no_child_has_its_end(sandbox, script, ended):
    prolog = 'eval "$(forkguard env)"; export SLURM_TASK_PID=$$; exec bash -c "$0"'
    sandbox.run("sh", "-c", prolog, script)
    assert [run["ended"] for run in listed(sandbox)["runs"]] == [ended]


def test_filters(sandbox, history):
    assert jobs(sandbox, "--problem", "efa-fork-abort") == ["1", "13"]
    assert jobs(sandbox, "--problem", "rank-exited-early") == ["11"]
    assert jobs(sandbox, "--job", "1") == ["1"]
    assert (
        len(
            jobs(
                sandbox, "--since", "1h", "--until", "2200-01-01T10:00", "--user", getpass.getuser()
            )
        )
        == 4
    )
    for words in ["--until", "1h"], ["--since", "2200-01-01"], ["--user", "another"]:
        assert jobs(sandbox, *words) == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["runs", "--since", "lately"], "--since: 'lately' is no time"),
        (["runs", "--problem", "stal"], "did you mean stall?"),
        (["runs", "absent"], "No such file"),
        *(
            ([name, "--job", "404"], "there is no run of the job '404' in")
            for name in ("runs", "report", "stacks")
        ),
        (["report", "--job", ""], "there is no run of the job ''"),
        (["report", "--run", "../x"], "there is no run '../x'"),
    ],
)
def test_bad_input_is_named(sandbox, words, message):
    as_job(sandbox, 4040, "true")
    result = sandbox.run(FORKGUARD, *words)
    assert (result.returncode, message in result.stderr, result.stdout) == (2, True, "")


def test_report_finds_a_job_or_a_run(sandbox, history):
    report = sandbox.report("--job", "1")
    assert (report["run"]["jobs"], report["run"]["user"]) == (["1"], getpass.getuser())
    assert where(report["findings"][0]) == place(history)
    assert sandbox.report("--run", report["run"]["id"]) == report
    assert sandbox.report("--job", "11")["ended_by"]


def test_a_requeued_job_and_an_array_are_found_by_every_name(sandbox):
    array = {"SLURM_ARRAY_JOB_ID": 20, "SLURM_ARRAY_TASK_ID": 3}
    as_job(sandbox, 23, "true", **array)
    as_job(sandbox, 23, "true", **array, SLURM_RESTART_COUNT=1)
    for name in "23", "20", "20_3":
        assert jobs(sandbox, "--job", name) == ["23", "23.1"]
        report = sandbox.report("--job", name)
        assert (report["run"]["jobs"], "findings of 2 runs" in report["notes"][-1]) == (
            ["23", "23.1"],
            True,
        )


def test_a_run_that_submits_jobs_is_reported_for_one_of_them(sandbox):
    job = sandbox.script(FORKS)
    script = f"SLURM_JOB_ID=5 python {job}; SLURM_JOB_ID=6 python -c pass"
    sandbox.run(FORKGUARD, "run", "--assume=efa", "sh", "-c", script)
    assert jobs(sandbox) == ["5", "6"]
    assert [len(sandbox.report("--job", name)["findings"]) for name in "56"] == [1, 0]


def test_a_running_job_is_listed_and_has_stacks(sandbox):
    waits = sandbox.write("waits.py", "print(flush=True); input()")
    running = sandbox.start(FORKGUARD, "run", PYTHON, waits, env={"FORKGUARD_JOB": "a/b c"})
    running.stdout.readline()
    as_job(sandbox, 2, "true")
    assert [run["ended"] for run in listed(sandbox)["runs"]] == ["running", "succeeded"]
    wait_until(lambda: "waits.py:1" in sandbox.run(FORKGUARD, "stacks", "--job", "a_b c").stdout)
    running.communicate("\n")
    assert listed(sandbox)["runs"][0]["ended"] == "succeeded"


def test_a_run_whose_end_nobody_saw_is_not_called_a_success(sandbox):
    script = 'eval "$(forkguard env)"; python -c "import os; os.kill(os.getpid(), 9)"'
    sandbox.run("sh", "-c", script)
    assert [run["ended"] for run in listed(sandbox)["runs"]] == ["unknown"]


def test_records_are_read_again_only_when_they_have_grown(sandbox, history):
    before = listed(sandbox)
    files = sorted(sandbox.default_runs.glob("*/*.jsonl"))
    texts = [path.read_text() for path in files]
    for path, text in zip(files, texts):
        path.write_text(" " * len(text))
    assert listed(sandbox) == before
    for path, text in zip(files, texts):
        path.write_text(text.replace("efa-fork-abort", "fork-corrupts-memory") + "\n")
    assert [one["problem"] for one in listed(sandbox)["problems"]] == ["fork-corrupts-memory"]


@pytest.mark.parametrize("damage", ["", "{", "[]", '{"format": 2}'])
def test_a_damaged_summary_is_made_again(sandbox, damage):
    as_job(sandbox, 1, "true")
    before = listed(sandbox)
    (summary,) = sandbox.default_runs.glob("*/.summary-*")
    summary.write_text(damage)
    assert listed(sandbox) == before


def test_every_stored_sample_is_listed_with_its_findings(sandbox):
    for sample in SAMPLES.glob("records-*"):
        copy = shutil.copytree(sample, sandbox.directory / sample.name)
        (run,) = listed(sandbox, copy)["runs"]
        expected = [finding["problem"] for finding in sandbox.report(copy)["findings"]]
        assert [finding["problem"] for finding in run["findings"]] == expected
        assert run["user"] in (getpass.getuser(), "root")


def test_the_stored_summary_is_read_in_place_of_the_records(sandbox):
    copy = shutil.copytree(SAMPLES / "records-format-1-site", sandbox.out)
    for path in copy.glob("*.jsonl"):
        path.write_bytes(b" " * path.stat().st_size)
    (run,) = listed(sandbox, copy, "--job", "4711")["runs"]
    assert (run["jobs"], run["program"], len(run["findings"])) == (["4711"], "train.py", 1)


def test_the_stored_records_have_their_job_and_late_ranks(sandbox):
    report = sandbox.report(SAMPLES / "records-format-1-site", "--job", "4711")
    assert (report["run"]["user"], report["coverage"]["ranks_seen"]) == ("root", [0, 1])


def test_a_jobs_text_stays_text(sandbox):
    as_job(sandbox, "\x1b[2J##[error]", PYTHON, sandbox.write("\x1b]0;x\n.py", ""))
    for words in ["runs"], ["runs", "--format=json"], ["report"]:
        text = sandbox.run(FORKGUARD, *words).stdout
        assert ("\x1b" in text, "##[" in text) == (False, False)
