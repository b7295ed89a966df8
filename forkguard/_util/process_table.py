"""A snapshot of this host's processes, from psutil. Not for code inside the job.

Importing psutil is slow, so a plain `forkguard run` and its summary must not import this module.
"""

from __future__ import annotations

import contextlib
from typing import Iterable

import psutil


class ProcessTable:
    def __init__(self) -> None:
        self.processes: dict[int, psutil.Process] = {}
        self.names: dict[int, str] = {}
        self._children: dict[int, list[int]] = {}
        # Not Process.children(): where /proc has hidepid=1, it fails at another user's process.
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                parent, self.names[pid] = process.ppid(), process.name()
                self.processes[pid] = process
                self._children.setdefault(parent, []).append(pid)

    def descendants(self, roots: Iterable[int]) -> list[int]:
        """Parents come before their children."""
        children = dict(self._children)
        found = [child for root in roots for child in children.pop(root, ())]
        for pid in found:
            found += children.pop(pid, ())
        return found


def is_running(process: psutil.Process) -> bool:
    """Return False for a zombie, and for a process whose pid has been reused."""
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
