"""What a timeline and a process tree consist of. Only the HTML report asks for them."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from forkguard.diagnosis.stalls.model import Stack
from forkguard.records.sites import Frame


class Moment(NamedTuple):
    """Something that the ranks of a lane did. Times count from each rank's own start."""

    kind: str  # fabric, hazard, fork, restart, death, stall or exit
    severity: str  # error, warning or none
    text: str
    place: Frame | str | None
    start: float  # of the earliest rank's first time
    end: float  # of the latest rank's first time
    total: int = 1
    total_is_exact: bool = True


class Lane(NamedTuple):
    """Ranks that did the same things, or the processes that have no rank."""

    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    programs: tuple[str, ...]
    moments: tuple[Moment, ...]


class Branch(NamedTuple):
    """Processes that look alike, and so do their children."""

    program: str
    processes: tuple[tuple[str, int], ...]  # hosts and pids
    ranks: tuple[int, ...]  # if they are the ranks themselves
    remarks: tuple[tuple[str, str], ...]  # severities and texts
    forks: int
    children: tuple[Branch, ...]


class Timeline(NamedTuple):
    lanes: tuple[Lane, ...]  # the troubled and the rare first
    tree: tuple[Branch, ...]
    other_stacks: Mapping[float, tuple[Stack, ...]]  # by Stall.began: what Stall.stacks leaves out
