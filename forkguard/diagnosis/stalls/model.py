"""The results of diagnosing a stall, and of `forkguard stacks`."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from forkguard.catalogue import Advice
from forkguard.records.sites import Frame, NativeFrame

if TYPE_CHECKING:  # Every report imports this module, and most have no stall.
    from forkguard.diagnosis.calls.divergence import RanksInCall
    from forkguard.diagnosis.stalls.states import MissingRanks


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
    deadlock: Advice | None = None  # for a child that waits for threads which it does not have
    source_stack: tuple[Frame, ...] = ()  # the native frames that have a line in the user's code


class WaitNode(NamedTuple):
    """Ranks that are in one place."""

    ranks: tuple[int, ...]
    doing: str
    where: Frame | None
    is_blamed: bool
    awaited: tuple[int, ...]  # the positions of the nodes that they wait for


class Stall(NamedTuple):
    outcome: str  # open, cleared, failed, stopped by SIGTERM, or ended by --kill-on-stall
    began: float
    waited: float
    waiting: tuple[RanksInCall, ...]
    missing: tuple[MissingRanks, ...]
    stacks: tuple[Stack, ...]  # of the missing ranks and their children
    cycle: tuple[int, ...] = ()  # Each of these ranks waits for the next.
    nodes: tuple[WaitNode, ...] = ()
    is_idle: bool = False  # No rank waits for another.


class Snapshot(NamedTuple):
    directory: str
    ranks: tuple[int, ...]
    world_size: int | None
    stacks: tuple[Stack, ...]
    notes: tuple[str, ...]
