"""Whether a run's processes are still alive. This runs inside jobs, so it cannot use psutil.

A pid is valid only on its own host and in its own PID namespace. Elsewhere the answer is unknown.
"""

from __future__ import annotations

import functools
import os
import re
from typing import Iterable

from forkguard._util import files, processes
from forkguard.records.runs import layout
from forkguard.records.runs.names import Name


@functools.lru_cache(maxsize=None)
def _namespace_of(pid: int) -> str | None:
    """Identify this boot and PID namespace. Return None if /proc belongs to another namespace."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            boot = file.read().decode().strip()
        namespace = os.stat("/proc/self/ns/pid").st_ino
        is_own_proc = os.readlink("/proc/self") == str(pid)
    except OSError:
        return None
    return f"{os.uname().nodename.replace('/', '_')}.{boot}.{namespace}" if is_own_proc else None


def add_owner(directory: str, pid: int) -> None:
    """Record that the run is active for as long as this process is alive."""
    namespace, status = _namespace_of(os.getpid()), processes.status(pid)
    name = f"{namespace}-{pid}-{status.start_ticks}" if namespace and status else "unknown"
    os.makedirs(os.path.join(directory, layout.OWNERS), 0o700, exist_ok=True)
    layout.touch(os.path.join(directory, layout.OWNERS, name))


def has_living_owner(directory: str) -> bool | None:
    """Return None if that cannot be known from here."""
    names = files.list_directory(os.path.join(directory, layout.OWNERS))
    here, owners = _namespace_of(os.getpid()), (name.rsplit("-", 2) for name in names)
    local = [owner[1:] for owner in owners if owner[0] == here and "".join(owner[1:]).isdecimal()]
    if any(processes.is_alive(int(pid), int(start_ticks)) for pid, start_ticks in local):
        return True
    return False if local and len(local) == len(names) else None


def _is_writer_alive(path: str, pid: int) -> bool:
    status = processes.status(pid)
    if not status or status.state in "ZX" or not os.access(path, os.R_OK):
        return False
    started = re.search(rb'"start_ticks":(\d+)', files.read(path, 1024))
    return not started or int(started[1]) == status.start_ticks  # Else the pid was reused.


def has_living_writer(directory: str, names: Iterable[Name]) -> bool:
    """Whether one of these record files belongs to a live process on this host."""
    return any(
        _is_writer_alive(os.path.join(directory, name.text), name.pid)
        for name in names
        if name.pid and processes.is_here(name.host or "")
    )
