"""Parses the records of how a process and its children ended: see csrc/endings/."""

from __future__ import annotations

from typing import NamedTuple

from forkguard.records import sites
from forkguard.records.sites import Frame, Record, optional, required


class End(NamedTuple):
    """As the process itself, its parent or `forkguard run` saw it."""

    time: float
    pid: int
    signal: int = 0
    status: int = 0
    stopped: float | None = None  # when its parent told it to stop
    forked_at: str | None = None
    is_chosen: bool = False  # It called sys.exit outside of any exception's handler.
    host: str | None = None  # None for a child, which is on its parent's

    @property
    def has_failed(self) -> bool:
        return bool(self.signal or self.status)


class Raised(NamedTuple):
    time: float
    name: str
    message: str  # only from a phrase in catalogue/exception_phrases.py on
    where: Frame | None
    source: str | None
    innermost: Frame | None
    has_sequel: bool


class Ends:
    def __init__(self) -> None:
        self.own: End | None = None
        self.children: list[End] = []  # those that failed
        self.stops: dict[int, float] = {}  # when it told each child to stop, by pid
        self.children_ended_well = 0
        self.exceptions: list[Raised] = []  # the last chain, the earliest first
        self.job: End | None = None  # the command's, from `forkguard run`
        self.is_at_time_limit = False
        self.has_left = False  # It stopped recording here, so its end is not to be expected.

    def add(self, record: Record, kind: str) -> None:
        time = required(record, "time_us", int) / 1e6
        if kind == "exception":
            is_sequel = self.exceptions and self.exceptions[-1].has_sequel
            self.exceptions = [*(self.exceptions[-8:] if is_sequel else ()), _raised(record, time)]
            return
        if kind == "left":
            self.has_left = True
            return
        pid, stopped = required(record, "pid", int), optional(record, "stopped_us", int)
        if kind == "stop":
            self.stops[pid] = time
            return
        end = End(
            time,
            pid,
            optional(record, "signal", int) or 0,
            optional(record, "status", int) or 0,
            None if stopped is None else stopped / 1e6,
            optional(record, "forked_at", str),
            bool(optional(record, "is_chosen", bool)),
            optional(record, "host", str),
        )
        if kind == "death":
            self.children.append(end._replace(stopped=self.stops.pop(pid, None)))
        elif kind == "job":
            self.job = end
            self.is_at_time_limit = bool(optional(record, "is_at_time_limit", bool))
        else:
            self.own = end
            self.children_ended_well = optional(record, "children_ended_well", int) or 0


def _raised(record: Record, time: float) -> Raised:
    innermost = optional(record, "innermost", dict)
    return Raised(
        time,
        required(record, "summary", str),
        optional(record, "message", str) or "",
        sites.read_where(record),
        sites.read_source(record),
        sites.read_frame(innermost) if innermost else None,
        bool(optional(record, "has_sequel", bool)),
    )
