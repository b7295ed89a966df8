"""The types of the timeline and the process tree."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from forkguard.diagnosis.stalls.model import Stack
from forkguard.records.sites import Frame


class TimelineEvent(NamedTuple):
    """Something that the ranks of a lane did. Times count from each rank's own start."""

    kind: str  # fabric, runtime, hazard, fork, restart, death, stall or exit
    severity: str  # error, warning or none
    text: str
    place: Frame | str | None
    start: float  # the first occurrence in the earliest rank
    end: float  # the first occurrence in the latest rank
    total: int = 1
    total_is_exact: bool = True
    is_cause: bool = False  # Harmless in itself, but a finding goes back to it.

    @property
    def key(self) -> tuple[object, ...]:
        """Events with the same key are shown as one."""
        return self.kind, self.severity, self.text, self.place


class Lane(NamedTuple):
    """One row of the timeline: ranks with the same events, or the processes without a rank."""

    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    programs: tuple[str, ...]
    events: tuple[TimelineEvent, ...]


class TreeNode(NamedTuple):
    """Processes with the same program, tags and children, shown as one."""

    program: str
    processes: tuple[tuple[str, int], ...]  # (host, pid)
    ranks: tuple[int, ...]  # empty for the children of ranks
    tags: tuple[tuple[str, str], ...]  # (severity, text)
    forks: int
    children: tuple[TreeNode, ...]


class Timeline(NamedTuple):
    lanes: tuple[Lane, ...]  # those with errors first, then those with the fewest ranks
    tree: tuple[TreeNode, ...]
    other_stacks: Mapping[float, tuple[Stack, ...]]  # the waiting ranks' stacks, by Stall.began
