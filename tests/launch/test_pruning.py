"""Old default runs are pruned. An active run stays, and a finding is removed only by age."""

import os
import shutil
import time

import pytest
from support import DATA, FORKGUARD, PYTHON

from forkguard.records.runs.pruning import KEPT_RUNS

WAITS = "print('started', flush=True); input()"
INSTALLS = "import forkguard; forkguard.install(); "

# Each starts a run that goes on until it reads a line.
STARTS = {
    "run": [FORKGUARD, "run", PYTHON, "-c", WAITS],
    "run, between commands": [FORKGUARD, "run", "env", "-i", PYTHON, "-c", WAITS],
    "in a launcher": ["sh", "-c", f'RANK=0 forkguard run true; python -c "{WAITS}"; true'],
    "env": ["sh", "-c", 'eval "$(forkguard env)"; python -c pass; echo started; read _'],
    "install": [PYTHON, "-c", INSTALLS + WAITS],
    "pytest": [PYTHON, "-m", "pytest", "-qs", "--forkguard", "test_waits.py"],
}
PLACES = {
    "here": [],
    "PID namespace": ["unshare", "--pid", "--fork", "--mount-proc"],
    "another host": ["unshare", "--uts", "sh", "-c", 'hostname other; exec "$@"', "sh"],
}


def age(directory, days):
    moment = time.time() - days * 86400
    for path in (*directory.iterdir(), directory):
        os.utime(path, (moment, moment))


def old_run(sandbox, number, days=0, records=None, has_ended=True):
    """Make a run's directory in the oldest layout, which has no owners."""
    directory = sandbox.default_runs / f"job-{number:012x}"
    directory.mkdir(parents=True)
    for source in records.iterdir() if records else ():
        shutil.copy(source, directory)
    for name in (".started", "other-1-1.jsonl", *([".ended"] if has_ended else [])):
        (directory / name).touch()
    age(directory, days + number % 100 / 1e5)
    return directory


def add_newer_runs(sandbox, place=()):
    """Add so many finished runs that every earlier one may be pruned."""
    for _ in range(2):  # The first start may only find that a run is over.
        taken = len(list(sandbox.default_runs.iterdir()))
        for _ in range(KEPT_RUNS):
            age(old_run(sandbox, int.from_bytes(os.urandom(5), "big")), -taken / 1e4)
        assert sandbox.run(*place, FORKGUARD, "run", "true").returncode == 0


def only_run(sandbox):
    (run,) = sandbox.default_runs.glob("[!.]*")
    return run


def test_the_newest_clean_runs_stay_and_so_do_the_users_files(sandbox):
    finished = [old_run(sandbox, number) for number in range(30)]
    annotated = finished.pop()
    (annotated / "notes.txt").write_text("mine")
    sandbox.run(FORKGUARD, "run", "true")
    assert [run.exists() for run in finished] == [n < KEPT_RUNS - 1 for n in range(29)]
    assert [path.name for path in annotated.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("sample", ["", "-stall", "-calls"])
def test_a_finding_is_removed_only_by_age(sandbox, sample):
    records = DATA / f"samples/records-format-1{sample}"
    recent, old = (old_run(sandbox, days, days, records) for days in (29, 31))
    lost = old_run(sandbox, 1, 1)
    (lost / "other-2-2.lost").touch()
    age(lost, 1)
    add_newer_runs(sandbox)
    assert sandbox.report(recent)["findings"]
    assert (lost.exists(), old.exists()) == (True, False)


def test_a_log_of_calls_may_hold_a_mismatch_and_stays(sandbox):
    run = old_run(sandbox, 1, 1)
    (run / "other-2-2.jsonl").write_text('{"type":"calls","first_calls":[]}\n')
    age(run, 1)
    add_newer_runs(sandbox)
    assert run.exists()


def test_a_run_that_may_be_active_elsewhere_stays_for_months(sandbox):
    quiet, abandoned = (old_run(sandbox, days, days, has_ended=False) for days in (60, 91))
    add_newer_runs(sandbox)
    assert (quiet.exists(), abandoned.exists()) == (True, False)


@pytest.mark.namespaces
@pytest.mark.parametrize("start", STARTS)
def test_an_active_run_stays_whoever_prunes(sandbox, start):
    sandbox.write("test_waits.py", f"def test(): {WAITS}")
    job = sandbox.start(*STARTS[start])
    assert "started" in job.stdout.readline()
    run = only_run(sandbox)
    files = set(run.iterdir())
    age(run, 40)
    for place in PLACES.values():
        add_newer_runs(sandbox, place)
    age(run, 400)
    add_newer_runs(sandbox)
    assert set(run.iterdir()) == files

    job.communicate("\n", timeout=60)
    add_newer_runs(sandbox)
    assert not run.exists()


@pytest.mark.parametrize("start", ["in a launcher", "install"])
def test_a_run_with_no_supervisor_is_found_to_be_over(sandbox, start):
    sandbox.run(*STARTS[start], stdin_text="\n")
    run = only_run(sandbox)
    add_newer_runs(sandbox)
    assert not run.exists()


@pytest.mark.namespaces
def test_a_run_that_left_a_process_in_the_background_stays(sandbox):
    code = "import time; open('started', 'w'); time.sleep(600)"
    script = f'python -c "{code}" >&- 2>&- & until [ -e started ]; do sleep 0.02; done'
    sandbox.run(FORKGUARD, "run", "sh", "-c", script)
    run = only_run(sandbox)
    for place in PLACES.values():
        add_newer_runs(sandbox, place)
    assert run.exists()


def test_a_run_that_only_submitted_its_job_stays_once_that_has_begun(sandbox):
    run = old_run(sandbox, 0, days=2)
    (run / "other-2-2.jsonl").touch()
    add_newer_runs(sandbox)
    assert run.exists()


def test_a_batch_jobs_run_waits_a_day_for_its_report(sandbox):
    sandbox.run(FORKGUARD, "run", "true", env={"SLURM_JOB_ID": 1})
    run = only_run(sandbox)
    add_newer_runs(sandbox)
    assert sandbox.run(FORKGUARD, "report", env={"SLURM_JOB_ID": 1}).returncode == 0
    age(run, 2)
    add_newer_runs(sandbox)
    assert not run.exists()
