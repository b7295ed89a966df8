"""In a batch job, `report` and `stacks` read that job's run, whatever other jobs do meanwhile."""

import json

import pytest
from support import FORKGUARD, PYTHON, slurm

SCHEDULERS = {
    "Slurm": lambda job: {"SLURM_JOB_ID": job},
    "Slurm, requeued": lambda job: {"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": job},
    "PBS": lambda job: {"PBS_JOBID": f"7[{job}].server"},
    "LSF": lambda job: {"LSB_JOBID": 7, "LSB_JOBINDEX": job},
    "Grid Engine": lambda job: {"JOB_ID": job, "SGE_TASK_ID": "undefined"},
    "Flux in Slurm": lambda job: {"SLURM_JOB_ID": 7, "FLUX_ENCLOSING_ID": f"ƒ{job}"},
    "HTCondor": lambda job: {"_CONDOR_JOB_AD": f"/execute/dir_{job}/.job.ad"},
}


def forks(times):
    return [PYTHON, "-c", f"import os\nfor _ in range({times}): os.fork() or os._exit(0)"]


def forks_reported(sandbox, *words, **variables):
    report = sandbox.run(FORKGUARD, "report", "--format", "json", *words, env=variables)
    return sum(fork["count"] for fork in json.loads(report.stdout)["forks"])


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_each_job_reads_its_own_run(sandbox, shared_bundle, scheduler):
    variables_of, without_python = SCHEDULERS[scheduler], shared_bundle / "forkguard-run"
    sandbox.run(FORKGUARD, "run", *forks(1), env=variables_of(1))
    sandbox.run(without_python, *forks(2), env={"FORKGUARD_PYTHON": "none", **variables_of(2)})
    assert [forks_reported(sandbox, **variables_of(job)) for job in (1, 2)] == [1, 2]
    assert forks_reported(sandbox) == 2, "outside a job, the newest of all"


@pytest.mark.parametrize("named", [[], ["records"]])
def test_jobs_that_share_an_out_directory(sandbox, named):
    sandbox.write("pyproject.toml", '[tool.forkguard]\nout = "records"')
    for job, times in ((1, 5), (1, 1), (2, 2)):
        sandbox.run(FORKGUARD, "run", *forks(times), env={"SLURM_JOB_ID": job})
    assert [forks_reported(sandbox, *named, SLURM_JOB_ID=job) for job in (1, 2)] == [1, 2]
    assert forks_reported(sandbox, *named, "--all", SLURM_JOB_ID=1) == 8


def test_install_marks_its_job_too(sandbox):
    for job in (1, 2):
        code = f"import forkguard; forkguard.install()\n{forks(job)[2]}"
        sandbox.run(PYTHON, "-c", code, env={"PBS_JOBID": job})
    assert forks_reported(sandbox, PBS_JOBID=1) == 1


@pytest.mark.parametrize("out", [{}, {"FORKGUARD_OUT": "records"}])
def test_a_job_with_no_run_does_not_report_another_jobs_run(sandbox, out):
    sandbox.run(FORKGUARD, "run", "true", env={"SLURM_JOB_ID": 1, **out})
    result = sandbox.run(FORKGUARD, "report", env={"SLURM_JOB_ID": 2, **out})
    assert result.returncode == 2
    assert "batch job 2 has no run" in result.stderr


def test_an_empty_run_is_reported_rather_than_the_one_before(sandbox):
    job = {"SLURM_JOB_ID": 1}
    sandbox.guard("true", env=job)
    sandbox.run(FORKGUARD, "env", "--out", sandbox.out, env=job)
    assert sandbox.run(FORKGUARD, "report", sandbox.out, env=job).returncode == 1


def test_stacks_shows_the_jobs_own_processes(sandbox):
    for job in (1, 2):
        script = sandbox.script("print(); input()", f"job{job}.py")
        sandbox.start(FORKGUARD, "run", PYTHON, script, env={"LSB_JOBID": job}).stdout.readline()
    shown = sandbox.run(FORKGUARD, "stacks", env={"LSB_JOBID": 1}).stdout
    assert "job1.py" in shown and "job2.py" not in shown


@pytest.mark.slurm
@pytest.mark.namespaces
def test_two_real_slurm_jobs_overlap(sandbox):
    sandbox.script("for _ in range(int(sys.argv[1])): reap(os.fork())")
    batch = """\
        #!/bin/sh
        srun forkguard run python job.py $1 && touch ran-$1
        until [ -e ran-1 -a -e ran-2 ]; do sleep 0.1; done
        forkguard report --format json >report-$1.json
    """
    sandbox.write("batch.sh", batch)
    submit = "for n in 1 2; do sbatch -Q -n 1 --mem 1 batch.sh $n; done"
    sandbox.run(*slurm(), "bash", "-c", f'{submit}; while [ "$(squeue -h)" ]; do sleep 0.1; done')
    reports = [json.loads((sandbox.directory / f"report-{n}.json").read_text()) for n in (1, 2)]
    assert [report["forks"][0]["count"] for report in reports] == [1, 2]
