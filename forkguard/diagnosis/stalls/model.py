"""The results of diagnosing a stall, and of `forkguard stacks`."""

from __future__ import annotations

from typing import NamedTuple

from forkguard.records.sites import Frame, NativeFrame


class Stack(NamedTuple):
    """The threads, from any number of processes, that have the same stack."""

    ranks: tuple[int, ...]
    processes: tuple[tuple[str, int], ...]  # hosts and pids
    role: str  # rank, child or other
    program: str
    thread: str | None  # the name of one of them; None for main threads
    threads: int
    doing: str
    where: Frame | None = None
    source: str | None = None
    python_stack: tuple[Frame, ...] = ()
    native_stack: tuple[NativeFrame, ...] = ()
    obstacle: str | None = None  # why a stack is missing


class Waiting(NamedTuple):
    ranks: tuple[int, ...]
    call: str
    tensor: str | None
    where: Frame | None


class Missing(NamedTuple):
    ranks: tuple[int, ...]
    state: str
    cause: str
    where: Frame | None


class Stall(NamedTuple):
    outcome: str  # open, cleared, failed, or ended by --kill-on-stall
    began: float
    waited: float
    source: str | None
    waiting: tuple[Waiting, ...]
    missing: tuple[Missing, ...]
    stacks: tuple[Stack, ...]  # of the missing ranks and their children


class Snapshot(NamedTuple):
    directory: str
    ranks: tuple[int, ...]
    world_size: int | None
    stacks: tuple[Stack, ...]
    notes: tuple[str, ...]
