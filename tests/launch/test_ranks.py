"""The shim, `run` and a bundle's shell script agree on who is a rank, and of which job."""

import os
from importlib import import_module

import pytest
from support import FORKGUARD

from forkguard._util.launchers import LAUNCHERS, WITH_RANK
from forkguard._util.ranks import MAX_WORLD_SIZE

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
    "a child of a lone MPI process": (
        IN_TASK,
        {"PMIX_RANK": 0, "OMPI_MCA_ess": "singleton"},
        False,
    ),
    "empty job id": (IN_TASK, {"SLURM_JOB_ID": "", "SLURM_PROCID": 0}, True),
    "task with an empty port": (TERMINAL + IN_TASK, {**STEP, "SLURM_PTY_PORT": ""}, True),
    "batch from a task": (IN_BATCH, {**STEP, "TITLE": "slurmstepd: [7.batch]"}, False),
    "batch from a shell": (IN_BATCH, {**PTY, "SCRIPT": "./slurm_script"}, False),
}


@pytest.fixture(params=["installed", "shell script"])
def run(request, sandbox, shared_bundle):
    sandbox.environment["FORKGUARD_PYTHON"] = "none"
    command = FORKGUARD if request.param == "installed" else shared_bundle / "bin/forkguard"
    return [command, "run", "--out", sandbox.out]


@pytest.mark.parametrize(("script", "variables", "is_rank"), CASES.values(), ids=CASES)
def test_who_is_a_rank_under_slurm(sandbox, run, script, variables, is_rank):
    keyboard, terminal = os.openpty()
    env = {"TERMINAL": os.ttyname(terminal), "SCRIPT": "job.sh", "TITLE": "sh", **variables}
    sandbox.run("bash", "-c", script, "bash", *run, "true", env=env)
    os.close(keyboard), os.close(terminal)
    (process,) = sandbox.records("process")
    by_shim, by_run = process["rank"] == 0, process["run"].startswith("job-")
    assert (by_shim, by_run) == (is_rank, is_rank)


@pytest.mark.parametrize("launcher", WITH_RANK, ids=lambda launcher: launcher.name)
def test_every_launcher_in_the_table_gives_a_rank(sandbox, run, launcher):
    sandbox.run(*run, "true", env={launcher.rank: 3, launcher.size: 4})
    (process,) = sandbox.records("process")
    assert (process["rank"], process["world_size"]) == (3, 4)
    assert (process["launchers"], process["run"][:4]) == ([launcher.name], "job-")


@pytest.mark.parametrize("text", ["", "-1", "1.0", " 1", "\u0663", MAX_WORLD_SIZE + 1, "9" * 30])
def test_a_value_that_is_not_a_rank_is_ignored(sandbox, run, text):
    result = sandbox.run(*run, "true", env={"RANK": text})
    (process,) = sandbox.records("process")
    assert (process["rank"], process["run"].startswith("job-"), result.stderr) == (None, False, "")


def test_every_adapter_in_the_table_exists():
    for name in {launcher.adapter for launcher in LAUNCHERS} - {""}:
        assert callable(import_module(f"forkguard.launch.adapters.{name}").arguments)


JOBS = {
    "Intel MPI": [{"I_MPI_HYDRA_UUID": "e14e"}, {"I_MPI_HYDRA_UUID": "f84e"}],
    "Intel MPI in Slurm's shell": [
        {"PMIX_NAMESPACE": "slurm.pmix.7.0", "I_MPI_HYDRA_UUID": uuid} for uuid in ("e14e", "f84e")
    ],
    "Open MPI": [{"OMPI_MCA_orte_precondition_transports": key} for key in ("a-b", "a-c")],
    "gloo": [{"HOROVOD_GLOO_RENDEZVOUS_PORT": 1, "HOROVOD_GLOO_RENDEZVOUS_ADDR": n} for n in "ab"],
    "torchrun": [{"MASTER_ADDR": "a", "MASTER_PORT": n, "WORLD_SIZE": 2} for n in (1, 2)],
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
