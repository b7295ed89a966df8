"""Ends a job that we started, and nothing else."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from forkguard._util import processes

# In the job's environment. By it we know the job's orphans, which are nobody's descendants.
MARK = "FORKGUARD_SUPERVISOR"

# The ranks write their last dumps and exit by themselves; then a launcher gets time to clean up.
_STAGES = ((None, 4.5), (signal.SIGTERM, 2.0), (signal.SIGKILL, 1.0), (signal.SIGKILL, 1.0))


def own_mark() -> str:
    status = processes.status(os.getpid())
    return f"{os.getpid()}.{status.start_ticks if status else 0}"


def _members(job: int | None, known: dict[int, int]) -> dict[int, int]:
    """Return the living ones, each with its start time: a pid alone may be somebody else's soon."""
    table, mark = processes.everyone(), f"{MARK}={own_mark()}".encode()
    roots = [
        pid for pid, start in known.items() if pid in table and table[pid].start_ticks == start
    ]
    roots += [
        pid for pid in table if pid == job or mark in processes.read(pid, "environ").split(b"\0")
    ]
    found = (*roots, *processes.descendants(roots, table))
    return {pid: table[pid].start_ticks for pid in found if table[pid].state != "Z"}


def end(job: int | None, *, are_ranks_leaving: bool) -> None:
    """`job` is our child and not yet reaped, or None."""
    members: dict[int, int] = {}
    for number, patience in _STAGES[0 if are_ranks_leaving else 1 :]:
        members = _members(job, members)
        for pid in members if number else ():
            with contextlib.suppress(OSError):
                os.kill(pid, number or 0)
        deadline = time.monotonic() + patience
        while any(processes.is_alive(*member) for member in members.items()):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        if not members:
            return
