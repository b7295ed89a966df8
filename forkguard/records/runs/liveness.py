"""Whether a run's processes still live. A pid means something only on its own host and in its own
PID namespace, so from anywhere else the answer is "cannot tell"."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from typing import Iterable

from forkguard._util import processes
from forkguard.records.runs import layout
from forkguard.records.runs.names import Name


@functools.lru_cache(maxsize=None)
def _namespace_of(pid: int) -> str | None:
    """Name the boot and the PID namespace of this process, if /proc is that namespace's."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            boot = file.read().decode().strip()
        namespace = os.stat("/proc/self/ns/pid").st_ino
        is_own_proc = os.readlink("/proc/self") == str(pid)
    except OSError:
        return None
    return f"{os.uname().nodename.replace('/', '_')}.{boot}.{namespace}" if is_own_proc else None


def add_owner(directory: str, pid: int) -> None:
    """Say that the run goes on for as long as this process lives."""
    namespace, status = _namespace_of(os.getpid()), processes.status(pid)
    name = f"{namespace}-{pid}-{status.start_ticks}" if namespace and status else "unknown"
    os.makedirs(os.path.join(directory, layout.OWNERS), 0o700, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        layout.create_empty(os.path.join(directory, layout.OWNERS, name))


def has_living_owner(directory: str) -> bool | None:
    """None when this process cannot tell."""
    try:
        names = os.listdir(os.path.join(directory, layout.OWNERS))
    except OSError:
        return None
    here, owners = _namespace_of(os.getpid()), (name.rsplit("-", 2) for name in names)
    local = [owner[1:] for owner in owners if owner[0] == here and "".join(owner[1:]).isdecimal()]
    if any(processes.is_alive(int(pid), int(start_ticks)) for pid, start_ticks in local):
        return True
    return False if local and len(local) == len(names) else None


def _is_writer_alive(path: str, pid: int) -> bool:
    status = processes.status(pid)
    if not status or status.state in "ZX":
        return False
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            started = re.search(rb'"start_ticks":(\d+)', file.read(1024) or b"")
    except OSError:
        return False
    return not started or int(started[1]) == status.start_ticks  # Else the pid is another's now.


def has_living_writer(directory: str, names: Iterable[Name]) -> bool:
    """Whether a process of this host that has a record file is alive."""
    return any(
        _is_writer_alive(os.path.join(directory, name.text), name.pid)
        for name in names
        if name.pid and processes.is_here(name.host or "")
    )
