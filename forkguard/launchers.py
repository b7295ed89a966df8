"""Whether this process is a rank of a launcher, and which job it belongs to.

The shim reads the rank itself (csrc/base/rank.c): it is there in processes where Python is not.
"""

from __future__ import annotations

import os
from typing import Iterator

from forkguard import processes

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


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    is_sane = text.isdecimal() and len(text) < 9 and int(text) <= _LARGEST_JOB
    return int(text) if is_sane else None


def _is_slurm_task() -> bool:
    task = os.environ.get("SLURM_PROCID", "")
    is_batch_script = (
        task == "0" and "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    )
    is_interactive_shell = "SLURM_PTY_PORT" in os.environ
    return task.isdigit() and not is_batch_script and not is_interactive_shell


def rank_and_size() -> tuple[int | None, int | None]:
    innermost = ["RANK"] if "TORCHELASTIC_RUN_ID" in os.environ else []
    for name in (*innermost, *_SIZE_VARIABLES):
        if _number(name) is not None and (name != "SLURM_PROCID" or _is_slurm_task()):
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
        or _from_variables("PMIX_NAMESPACE")
        or _hydra_job()
        or _from_variables("HOROVOD_GLOO_RENDEZVOUS_PORT", "HOROVOD_GLOO_RENDEZVOUS_ADDR")
        or (slurm_step if _is_slurm_task() else None)
    )


def recurring_job_identity() -> str:
    """Return text that is the same in all ranks of this job, and perhaps of the next one too."""
    return _rendezvous_job() or _common_ancestor()


def rank_label() -> str:
    """Return text that tells this rank from the others."""
    ranks = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    return "-".join(rank[:12] for rank in ranks if rank.isdigit())
