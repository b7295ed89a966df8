"""Parses the watchdogs' records, from a record file or from the data lines of a log."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable, NamedTuple, Sequence, TypeVar

from forkguard._util.ranks import MAX_WORLD_SIZE
from forkguard.catalogue import Advice, advise
from forkguard.catalogue.threads import DEADLOCK
from forkguard.records import native_lines, sites
from forkguard.records.sites import Frame, NativeFrame, Record, optional, required

_T = TypeVar("_T")
_ACTIVITIES = ("idle", "spinning", "sleeping", "computing", "transferring", "calling")


class Thread(NamedTuple):
    id: int
    name: str
    state: str  # as in /proc/PID/stat
    alike: int  # threads with this stack
    where: Frame | None
    source: str | None
    python_stack: tuple[Frame, ...]
    native_stack: tuple[NativeFrame, ...]
    wait: str | None  # child, lock, shared-lock, sleep, read, write, poll or other
    awaited_pid: int | None


class Process(NamedTuple):
    pid: int
    parent_pid: int | None
    name: str
    state: str
    is_forked: bool
    wait_status: int | None  # of a zombie
    obstacle: str | None  # why it has no stacks
    threads: tuple[Thread, ...]  # the main one first
    forked_at: str | None = None
    through: str | None = None
    deadlock: Advice | None = None  # if it waits for threads that its fork left behind


class Call(NamedTuple):
    name: str
    kind: str = "collective"  # or message, start, shutdown
    group: int | None = None  # None is taken to mean every rank
    number: int | None = None
    peer: int | None = None
    label: str | None = None
    where: Frame | None = None
    source: str | None = None


class Membership(NamedTuple):
    size: int
    rank: int
    calls: int


class Death(NamedTuple):
    pid: int
    signal: int
    forked_at: str | None
    seconds_ago: float


class Author(NamedTuple):
    """The process that wrote a record."""

    host: str
    pid: int
    rank: int | None
    world_size: int | None
    takes_part: bool  # It has begun to initialise MPI, Horovod or torch.distributed.
    time: float  # by its own host's clock


class Dump(NamedTuple):
    author: Author
    stall: int | None = None
    ask: int | None = None
    limit: float | None = None
    quiet: float = 0.0  # seconds since it entered or left a call
    activity: str | None = None  # None if it was not measured
    is_overdue: bool = False
    waiting: Call | None = None
    waited: float = 0.0
    left: tuple[Call, ...] = ()  # the last finished calls, newest first
    groups: tuple[tuple[int, Membership], ...] = ()
    deaths: tuple[Death, ...] = ()
    horovod_missing: str | None = None
    process: Process | None = None
    children: tuple[Process, ...] = ()

    @property
    def main(self) -> Thread | None:
        return self.process.threads[0] if self.process and self.process.threads else None


class Exit(NamedTuple):
    author: Author
    status: int
    left: tuple[Call, ...]


class Event(NamedTuple):
    author: Author
    stall: int
    kind: str  # began, cleared, failed or ended
    waited: float
    ask: int | None  # The id of the request whose dumps belong to this stall.
    missing: tuple[int, ...]  # dead ranks, in an event that `run` wrote


# Thousands of ranks have the same stack, so keep one copy of each equal value.
_intern: Callable[[_T], _T] = functools.lru_cache(maxsize=4096)(lambda value: value)


def _seconds(record: Record, key: str) -> float:
    return (optional(record, key, int) or 0) / 1000


def _list(record: Record, key: str) -> list[Any]:
    return optional(record, key, list) or []


def _where(record: Record) -> Frame | None:
    return _intern(sites.read_where(record))


def _native_line(stack: Sequence[NativeFrame], time: float) -> Frame | None:
    """Return no line for the interpreter's frames: its C source is not the user's."""
    is_python = any("python" in os.path.basename(frame.library) for frame in stack)
    return None if is_python else native_lines.locate(stack, time)


def _thread(record: Record) -> Thread:
    python_stack = _intern(tuple(map(sites.read_frame, _list(record, "python_stack"))))
    native_stack = _intern(tuple(map(sites.read_native_frame, _list(record, "native_stack"))))
    wait = optional(record, "wait", dict) or {}
    return Thread(
        id=required(record, "id", int),
        name=optional(record, "name", str) or "?",
        state=optional(record, "state", str) or "?",
        alike=optional(record, "count", int) or 1,
        where=_where(record),
        source=sites.read_source(record),
        python_stack=python_stack,
        native_stack=native_stack,
        wait=optional(wait, "kind", str),
        awaited_pid=optional(wait, "pid", int),
    )


def read_process(record: Record, time: float) -> Process:
    threads = [_thread(thread) for thread in _list(record, "threads")]
    if threads and not any(thread.python_stack for thread in threads):
        where = threads[0].where or _native_line(threads[0].native_stack, time)
        threads[0] = threads[0]._replace(where=where)
    deadlock = optional(record, "deadlock", dict)
    return Process(
        pid=required(record, "pid", int),
        parent_pid=optional(record, "parent_pid", int),
        name=optional(record, "name", str) or "?",
        state=optional(record, "state", str) or "?",
        is_forked=bool(optional(record, "forked", bool)),
        wait_status=optional(record, "wait_status", int),
        obstacle=optional(record, "obstacle", str),
        threads=tuple(threads),
        deadlock=advise(DEADLOCK, *sites.read_facts(deadlock)) if deadlock else None,
    )


def _call(record: Record, time: float) -> Call:
    caller = optional(record, "caller", dict)
    where = _native_line([sites.read_native_frame(caller)], time) if caller else _where(record)
    return _intern(
        Call(
            name=required(record, "name", str),
            kind=required(record, "kind", str),
            group=optional(record, "group", int),
            number=optional(record, "number", int),
            peer=optional(record, "peer", int),
            label=optional(record, "label", str),
            where=where,
            source=sites.read_source(record),
        )
    )


def _membership(record: Record) -> tuple[int, Membership]:
    numbers = (required(record, key, int) for key in Membership._fields)
    return required(record, "id", int), Membership(*numbers)


def _death(record: Record) -> Death:
    pid, signal = required(record, "pid", int), required(record, "signal", int)
    return Death(pid, signal, optional(record, "forked_at", str), _seconds(record, "ago_ms"))


def _author(record: Record) -> Author:
    rank, size = optional(record, "rank", int), optional(record, "world_size", int)
    return Author(
        host=required(record, "host", str),
        pid=required(record, "pid", int),
        rank=rank if rank is not None and rank < MAX_WORLD_SIZE else None,
        world_size=size if size and size <= MAX_WORLD_SIZE else None,
        takes_part=bool(optional(record, "takes_part", bool)),
        time=required(record, "time_us", int) / 1e6,
    )


class Journal:
    """The watchdogs' records, each process's in the order in which it wrote them."""

    def __init__(self) -> None:
        self.watchers: list[Author] = []
        self.dumps: list[Dump] = []
        self.events: list[Event] = []
        self.exits: dict[tuple[str, int], Exit] = {}
        self._children: dict[tuple[str, int, int], list[Process]] = {}

    def add(self, record: Record) -> None:
        """Raises ValueError for a damaged record."""
        kind, author = required(record, "type", str), _author(record)
        if kind == "watch":
            self.watchers.append(author)
            self.exits.pop(author[:2], None)
        elif kind == "exit":
            left = tuple(_call(call, author.time) for call in _list(record, "left"))
            self.exits[author[:2]] = Exit(author, required(record, "status", int), left)
        elif kind == "stall":
            stall, event = required(record, "stall", int), required(record, "event", str)
            waited, ask = _seconds(record, "waited_ms"), optional(record, "ask", int)
            missing = tuple(
                required({"rank": rank}, "rank", int) for rank in _list(record, "missing")
            )
            self.events.append(Event(author, stall, event, waited, ask, missing))
        elif kind == "child":
            child = read_process(required(record, "process", dict), author.time)._replace(
                forked_at=optional(record, "forked_at", str),
                through=optional(record, "through", str),
            )
            key = (*author[:2], required(record, "dump", int))
            self._children.setdefault(key, []).append(child)
        elif kind == "dump":
            self.dumps.append(self._dump(record, author))

    def _dump(self, record: Record, author: Author) -> Dump:
        waiting, process = optional(record, "waiting", dict), optional(record, "process", dict)
        activity = optional(record, "activity", str)
        children = self._children.pop((*author[:2], required(record, "dump", int)), ())
        return Dump(
            author=author,
            stall=optional(record, "stall", int),
            ask=optional(record, "ask", int),
            limit=_seconds(record, "limit_ms") or None,
            quiet=_seconds(record, "quiet_ms"),
            activity=activity if activity in _ACTIVITIES else None,
            is_overdue=bool(optional(record, "overdue", bool)),
            waiting=_call(waiting, author.time) if waiting else None,
            waited=_seconds(waiting or {}, "waited_ms"),
            left=tuple(_call(call, author.time) for call in _list(record, "left")),
            groups=tuple(map(_membership, _list(record, "groups"))),
            deaths=tuple(map(_death, _list(record, "deaths"))),
            horovod_missing=optional(record, "horovod_missing", str),
            process=read_process(process, author.time) if process else None,
            children=tuple(children),
        )

    def extend(self, other: Journal) -> None:
        for author in other.watchers:
            self.exits.pop(author[:2], None)
        self.watchers += other.watchers
        self.dumps += other.dumps
        self.events += other.events
        self.exits.update(other.exits)
