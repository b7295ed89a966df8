"""This process's rank, and the job that it belongs to. The variables are in launchers.py.

csrc/base/rank.c and a bundle's without-python.sh run where Python does not, so they repeat the
rules for Slurm and torchrun. tests/launch/test_ranks.py gives all three the same cases.
"""

from __future__ import annotations

import os

from forkguard._util import processes
from forkguard._util.launchers import (
    LAUNCHERS,
    RAYLET,
    RENDEZVOUS_ID,
    SCHEDULERS,
    WITH_RANK,
    Launcher,
)

MAX_WORLD_SIZE = 1 << 20  # A larger rank or size comes from a wrong variable, or from damage.

_SALLOC_STEP_ID = "4294967290"
_MAX_BATCH_JOB_ID_LENGTH = 100


def _number_text(variable: str) -> str:
    text = os.environ.get(variable, "")
    return text if text.isascii() and text.isdecimal() and len(text) < 19 else ""


def _number(variable: str) -> int | None:
    text = _number_text(variable)
    return int(text) if text and int(text) <= MAX_WORLD_SIZE else None


def _is_in_slurm_script_or_shell() -> bool:
    """Slurm calls a batch script or an interactive shell task 0, though neither is a rank.

    Slurm never clears a variable either, so a job that is submitted from a task still has that
    task's step id. Only the process tree then shows what it is.
    """
    if not os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_PROCID") != "0":
        return False
    if os.environ.get("SLURM_STEP_ID", _SALLOC_STEP_ID) == _SALLOC_STEP_ID:
        return True
    pid = os.environ.get("SLURM_TASK_PID", "self")
    task = processes.status(pid) or processes.status("self")  # A container may hide the task.
    if task and b".batch]" in processes.read(task.parent, "cmdline"):  # slurmstepd's title
        return True
    if not task or not os.environ.get("SLURM_PTY_PORT"):
        return False
    # Under `srun --pty -n 2 python`, task 0 has a terminal but is not a shell.
    is_first_of_many = pid == str(os.getpid()) and os.environ.get("SLURM_STEP_NUM_TASKS") != "1"
    is_batch_script = b"/slurm_script" in processes.read(pid, "cmdline")  # if slurmstepd is hidden
    return is_batch_script or (task.has_terminal and not is_first_of_many)


def _is_set_by_slurm(launcher: Launcher) -> bool:
    """Slurm's MPI plugins set the variables of PMIx and PMI too."""
    if launcher.name == "pmix":
        return os.environ.get("PMIX_NAMESPACE", "").startswith("slurm.pmix.")
    if launcher.name == "pmi":
        is_overwritten = os.environ.get("MPI_LOCALRANKID") or os.environ.get("FLUX_TASK_RANK")
        return bool(os.environ.get("PMI_JOBID")) and not is_overwritten
    return launcher.name == "slurm"


def _is_ray_worker() -> bool:
    return os.environ.get(RAYLET) == str(os.getppid())


def _rank_from(launcher: Launcher) -> int | None:
    rank = _number(launcher.rank)
    # Open MPI calls a process that no launcher started rank 0, and a worker inherits the raylet's.
    is_lone = launcher.name == "pmix" and os.environ.get("OMPI_MCA_ess") == "singleton"  # noqa: SIM112
    if rank is None or is_lone or _is_ray_worker():
        return None
    return None if _is_set_by_slurm(launcher) and _is_in_slurm_script_or_shell() else rank


def rank_and_size() -> tuple[int | None, int | None]:
    # torchrun runs inside other launchers, and almost never around one.
    first = "torch" if os.environ.get("TORCHELASTIC_RUN_ID") else None
    for launcher in sorted(WITH_RANK, key=lambda launcher: launcher.name != first):
        rank = _rank_from(launcher)
        if rank is not None:
            return rank, _number(launcher.size)
    return None, None


def is_inside_launcher() -> bool:
    return rank_and_size()[0] is not None or _is_ray_worker()


def rank_label() -> str:
    """Return text that differs between the ranks of a job, even where launchers are nested."""
    numbers = (_number(launcher.rank) for launcher in WITH_RANK)
    return "-".join(str(number) for number in numbers if number is not None)


def _joined_values(variables: tuple[str, ...]) -> str:
    return ".".join(filter(None, map(os.environ.get, variables)))


def _hydra_control_port() -> str | None:
    """MPICH sets no job id, but all of a job's proxies connect to the same host and port."""
    for pid, _ in processes.lineage(os.getppid()):
        words = os.fsdecode(processes.read(pid, "cmdline")).split("\0")
        if "--control-port" in words[:-1]:
            return words[words.index("--control-port") + 1]
    return None


def _ray_job() -> str:
    """Each cluster numbers its jobs from 1. The raylets of one have the same session's name."""
    words = os.fsdecode(processes.read(os.getppid(), "cmdline")).split("\0")
    session = [word for word in words if word.startswith("--session-name=")]
    return " ".join([*session, os.environ.get("RAY_JOB_ID", "")])


def _job_id_from(launcher: Launcher) -> str | None:
    # A Slurm script or shell has these ids too, and may start any number of jobs.
    if launcher.name == "pmix" and _is_set_by_slurm(launcher):
        return None
    if launcher.name == "slurm" and _rank_from(launcher) is None:
        return None
    if launcher.job_id and os.environ.get(launcher.job_id[0]):
        return _joined_values(launcher.job_id)
    return _hydra_control_port() if launcher.name == "pmi" and "PMI_RANK" in os.environ else None


def unique_job_identity() -> str | None:
    """Return text that is the same in all ranks of this job, and differs from job to job."""
    if _is_ray_worker():
        return _ray_job()
    return next(filter(None, map(_job_id_from, LAUNCHERS)), None)


def recurring_job_identity() -> str:
    """Return text that is the same in all ranks of this job, and perhaps of the next one too."""
    is_one_host = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    if os.environ.get(RENDEZVOUS_ID[0]) and not is_one_host:
        return _joined_values(RENDEZVOUS_ID)
    # The launcher is the nearest ancestor that lacks this rank's variables.
    names = (launcher.rank for launcher in WITH_RANK if launcher.rank in os.environ)
    assignments = {os.fsencode(f"{name}={os.environ[name]}") for name in names}
    ancestor = (0, 0)
    for ancestor in processes.lineage(os.getppid()):
        if not assignments <= set(processes.read(ancestor[0], "environ").split(b"\0")):
            break
    return f"{os.uname().nodename} {ancestor}"


def batch_job() -> str | None:
    """Return the batch job's id, usable in a file name: "101", or "101.1" after a requeue."""
    for marker, variables in SCHEDULERS.items():
        if os.environ.get(marker):
            return _joined_values(variables).replace("/", "_")[-_MAX_BATCH_JOB_ID_LENGTH:]
    return None


def batch_job_names() -> list[str]:
    """Return its id, and for a task of a Slurm array also the name that squeue shows."""
    job = batch_job()
    array = [_number_text(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
    return [job, *(["_".join(array)] if all(array) else [])] if job else []
