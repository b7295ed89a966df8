"""Whether this process is a rank of a launcher, and which job it belongs to.

The shim reads the rank itself (csrc/base/rank.c): it is there in processes where Python is not.
A bundle's without-python.sh has these rules too. A test holds all three to one table.
"""

from __future__ import annotations

import os
from typing import Iterator

from forkguard._util import processes

# Each rank variable with its world's size, in the shim's order.
_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMIX_RANK": "SLURM_STEP_NUM_TASKS",
    "PMI_RANK": "PMI_SIZE",
    "HOROVOD_RANK": "HOROVOD_SIZE",
    "RANK": "WORLD_SIZE",
    "SLURM_PROCID": "SLURM_NTASKS",
}
_LARGEST_JOB = 1 << 20
_INTERACTIVE_STEP = "4294967290"  # of salloc's shell


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    is_sane = text.isdecimal() and len(text) < 9 and int(text) <= _LARGEST_JOB
    return int(text) if is_sane else None


def _is_outside_slurm_task() -> bool:
    """Slurm calls a batch script and an interactive shell task 0, and they are no ranks.

    It never clears a variable either, so what they start or submit inherits theirs.
    """
    if "SLURM_JOB_ID" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    if os.environ.get("SLURM_STEP_ID", _INTERACTIVE_STEP) == _INTERACTIVE_STEP:
        return True
    pid = os.environ.get("SLURM_TASK_PID", "self")
    task = processes.status(pid) or processes.status("self")  # A container may hide it.
    if task and b".batch]" in processes.read(task.parent, "cmdline"):  # slurmstepd's title
        return True
    if not task or "SLURM_PTY_PORT" not in os.environ:
        return False
    # Under `srun --pty -n 2 python`, task 0 has a terminal and is no shell.
    is_first_of_many = pid == str(os.getpid()) and os.environ.get("SLURM_STEP_NUM_TASKS") != "1"
    is_batch_script = b"/slurm_script" in processes.read(pid, "cmdline")  # if slurmstepd is hidden
    return is_batch_script or (task.has_terminal and not is_first_of_many)


def _is_from_slurm(name: str) -> bool:
    """Slurm's MPI plugins set the rank variables of other launchers."""
    if name == "PMIX_RANK":
        return os.environ.get("PMIX_NAMESPACE", "").startswith("slurm.pmix.")
    if name == "PMI_RANK":
        is_overwritten = "MPI_LOCALRANKID" in os.environ or "FLUX_TASK_RANK" in os.environ
        return "PMI_JOBID" in os.environ and not is_overwritten
    return name == "SLURM_PROCID"


def _has_rank(name: str) -> bool:
    return _number(name) is not None and not (_is_from_slurm(name) and _is_outside_slurm_task())


def rank_and_size() -> tuple[int | None, int | None]:
    innermost = ["RANK"] if "TORCHELASTIC_RUN_ID" in os.environ else []
    for name in (*innermost, *_SIZE_VARIABLES):
        if _has_rank(name):
            return _number(name), _number(_SIZE_VARIABLES[name])
    return None, None


def is_inside_launcher() -> bool:
    return rank_and_size()[0] is not None


def _ancestors() -> Iterator[tuple[int, str]]:
    """Yield each one's pid and start time, nearest first."""
    pid = os.getppid()
    while pid > 0:
        status = processes.status(pid)
        yield pid, str(status.start_ticks) if status else ""
        pid = status.parent if status else 0


def _from_variables(key: str, *others: str) -> str | None:
    if key not in os.environ:
        return None
    return " ".join(os.environ.get(name, "") for name in (key, *others))


def _hydra_job() -> str | None:
    """MPICH's launcher names the job in no variable, but each of its proxies calls one port."""
    for pid, _ in _ancestors() if "PMI_RANK" in os.environ else ():
        words = os.fsdecode(processes.read(pid, "cmdline")).split("\0")
        if "--control-port" in words[:-1]:
            return words[words.index("--control-port") + 1]
    return None


def _rendezvous_job() -> str | None:
    is_one_host = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    if is_one_host:
        return None
    return _from_variables("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")


def _common_ancestor() -> str:
    """The nearest process above us that is not part of this rank: the launcher, on this host."""
    ours = {
        os.fsencode(f"{name}={os.environ[name]}") for name in _SIZE_VARIABLES if name in os.environ
    }
    ancestor = (0, "")
    for ancestor in _ancestors():
        if not ours <= set(processes.read(ancestor[0], "environ").split(b"\0")):
            break
    return f"{os.uname().nodename} {ancestor}"


def unique_job_identity() -> str | None:
    """Return text that is the same in all ranks of this job, and differs from job to job."""
    slurm_step = _from_variables("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    return (
        _from_variables("OMPI_MCA_orte_precondition_transports")
        or (None if _is_from_slurm("PMIX_RANK") else _from_variables("PMIX_NAMESPACE"))
        or _from_variables("I_MPI_HYDRA_UUID")
        or _hydra_job()
        or _from_variables("HOROVOD_GLOO_RENDEZVOUS_PORT", "HOROVOD_GLOO_RENDEZVOUS_ADDR")
        or _from_variables("FLUX_JOB_ID", "FLUX_JOB_ID_PATH")
        or (slurm_step if _has_rank("SLURM_PROCID") else None)
    )


def recurring_job_identity() -> str:
    """Return text that is the same in all ranks of this job, and perhaps of the next one too."""
    return _rendezvous_job() or _common_ancestor()


def rank_label() -> str:
    """Return text that tells this rank from the others."""
    ranks = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    return "-".join(rank[:12] for rank in ranks if rank.isdigit())
