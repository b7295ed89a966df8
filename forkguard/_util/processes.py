"""Reads one process's entries in /proc, for code that runs inside the job or in every rank.

Such code cannot import psutil, and records identify a process by its start ticks, which psutil
does not expose. Everything else uses process_table.py.
"""

from __future__ import annotations

import functools
import os
from typing import Iterator, NamedTuple

from forkguard._util import files


class Status(NamedTuple):
    state: str
    parent: int
    start_ticks: int  # With the pid, this identifies a process even if the pid is reused.
    has_terminal: bool


def read(pid: int | str, file_name: str) -> bytes:
    return files.read(f"/proc/{pid}/{file_name}")


def status(pid: int | str) -> Status | None:
    fields = read(pid, "stat").rpartition(b")")[2].split()
    if not fields:
        return None
    return Status(fields[0].decode(), int(fields[1]), int(fields[19]), fields[4] != b"0")


def is_here(host: str) -> bool:
    return host == os.uname().nodename


@functools.lru_cache(maxsize=None)
def pid_namespace() -> int | None:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return None


def lineage(pid: int) -> Iterator[tuple[int, int]]:
    """Yield the pid and start time of this process, and then of each ancestor."""
    while pid > 0:
        now = status(pid)
        yield pid, now.start_ticks if now else 0
        pid = now.parent if now else 0


def is_descendant(host: str, pid: int) -> bool:
    return is_here(host) and pid != os.getpid() and os.getpid() in dict(lineage(pid))


def is_alive(pid: int, start_ticks: int | None) -> bool:
    now = status(pid)
    return now is not None and now.start_ticks == start_ticks and now.state not in "ZX"


def is_stopped(pid: int) -> bool:
    now = status(pid)
    return now is not None and now.state == "T"
