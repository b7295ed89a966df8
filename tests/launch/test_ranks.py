"""The shim, `run` and a bundle's shell script agree on who is a rank, and of which job."""

import os

import pytest
from support import FORKGUARD, Sandbox

STEP = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 2}
PTY = {**STEP, "SLURM_PTY_PORT": 4000}
PMIX = {"PMIX_RANK": 0, "PMIX_NAMESPACE": "slurm.pmix.7.0"}
PMI2 = {"PMI_RANK": 0, "PMI_JOBID": "7.0"}

# How Slurm's task starts the command. It leads a session, so opening a terminal makes that its own.
TASK = 'export SLURM_TASK_PID=$$; exec "$@"'
IN_TASK = 'export SLURM_TASK_PID=$$; "$@"; exit'
TERMINAL = 'exec <"$TERMINAL"; '
IN_BATCH = f"""echo '{IN_TASK}' >$SCRIPT; exec -a "$TITLE" sh -c 'sh $SCRIPT "$@"; exit' sh "$@\""""

CASES = {
    "task": (TASK, STEP, True),
    "batch script": (IN_TASK, {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0}, False),
    "salloc's shell": (IN_TASK, {**PTY, "SLURM_STEP_ID": 4294967290}, False),
    "srun's shell": (TERMINAL + IN_TASK, PTY, False),
    "srun's shell, with pmix": (TERMINAL + IN_TASK, {**PTY, **PMIX}, False),
    "srun's shell, with pmi2": (TERMINAL + IN_TASK, {**PTY, **PMI2}, False),
    "mpiexec in that": (TERMINAL + IN_TASK, {**PTY, **PMI2, "MPI_LOCALRANKID": 0}, True),
    "container in that": (TERMINAL + '"$@"; exit', {**PTY, "SLURM_TASK_PID": 1 << 23}, False),
    "task from a shell": (IN_TASK, {**PTY, **PMIX}, True),
    "first task with a terminal": (TERMINAL + TASK, PTY, True),
    "only task with a terminal": (TERMINAL + TASK, {**PTY, "SLURM_STEP_NUM_TASKS": 1}, False),
    "batch from a task": (IN_BATCH, {**STEP, "TITLE": "slurmstepd: [7.batch]"}, False),
    "batch from a shell": (IN_BATCH, {**PTY, "SCRIPT": "./slurm_script"}, False),
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    box = Sandbox(tmp_path_factory.mktemp("ranks"))
    box.run(FORKGUARD, "bundle", "fg")
    return box.directory / "fg"


@pytest.fixture(params=["installed", "shell script"])
def run(request, sandbox, bundle):
    sandbox.environment["FORKGUARD_PYTHON"] = "none"
    command = [FORKGUARD, "run"] if request.param == "installed" else [bundle / "forkguard-run"]
    return [*command, "--out", sandbox.out]


@pytest.mark.parametrize(("script", "variables", "is_rank"), CASES.values(), ids=CASES)
def test_who_is_a_rank_under_slurm(sandbox, run, script, variables, is_rank):
    keyboard, terminal = os.openpty()
    env = {"TERMINAL": os.ttyname(terminal), "SCRIPT": "job.sh", "TITLE": "sh", **variables}
    sandbox.run("bash", "-c", script, "bash", *run, "true", env=env)
    os.close(keyboard), os.close(terminal)
    (process,) = sandbox.records("process")
    by_shim, by_run = process["rank"] == 0, process["run"].startswith("job-")
    assert (by_shim, by_run) == (is_rank, is_rank)


JOBS = {
    "Intel MPI": [{"I_MPI_HYDRA_UUID": "e14e"}, {"I_MPI_HYDRA_UUID": "f84e"}],
    "Intel MPI in Slurm's shell": [
        {"PMIX_NAMESPACE": "slurm.pmix.7.0", "I_MPI_HYDRA_UUID": uuid} for uuid in ("e14e", "f84e")
    ],
    "Flux": [{"FLUX_JOB_ID": "f2dY"}, {"FLUX_JOB_ID": "f5Hn"}],
    "nested Flux": [{"FLUX_JOB_ID": "f2dY", "FLUX_JOB_ID_PATH": f"/{n}/f2dY"} for n in "ab"],
}


@pytest.mark.parametrize("jobs", JOBS.values(), ids=JOBS)
def test_ranks_below_different_parents_make_one_run(sandbox, run, jobs):
    for rank in (0, 1):
        for variables in jobs:
            script = f'PMI_RANK={rank} PMI_SIZE=2 "$@"; exit'
            sandbox.run("sh", "-c", script, "proxy", *run, "true", env=variables)
    runs = {}
    for process in sandbox.records("process"):
        runs.setdefault(process["run"], []).append(process["rank"])
    assert list(runs.values()) == [[0, 1], [0, 1]]
