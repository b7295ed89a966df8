"""Parses the watchdogs' records, from a record file or from the data lines of a log."""

from __future__ import annotations

from typing import NamedTuple, Optional, Tuple

from forkguard._util.ranks import MAX_WORLD_SIZE
from forkguard.catalogue import Advice, advise
from forkguard.catalogue.threads import DEADLOCK
from forkguard.records import native_lines, sites
from forkguard.records.calls import Call, Log, Reader, intern, listed, read_call
from forkguard.records.sites import Frame, NativeFrame, Record, optional, required

_ACTIVITIES = ("idle", "spinning", "sleeping", "computing", "transferring", "calling")
ProcessKey = Tuple[str, int, Optional[int]]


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
    source_stack: tuple[Frame, ...] = ()  # the native frames that have a line in the user's code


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
    launch: int | None = None  # differs between the job steps of a run, and torchrun's attempts
    pid_namespace: int | None = None

    @property
    def process(self) -> ProcessKey:
        """Ranks in containers of their own may share a host name and a pid."""
        return self.host, self.pid, self.pid_namespace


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
    awaited: tuple[Call, ...] = ()  # the unfinished requests of that wait, or the call itself
    log: Log = Log()
    reason: str | None = None  # "idle" or "stop", for a dump that belongs to no announced stall
    thread: int | None = None  # the one that makes the calls
    deaths: tuple[Death, ...] = ()
    horovod_missing: str | None = None
    process: Process | None = None
    children: tuple[Process, ...] = ()

    @property
    def main(self) -> Thread | None:
        """The thread whose line is the rank's: the one that makes its calls."""
        threads = self.process.threads if self.process else ()
        return next((one for one in threads if one.id == self.thread), next(iter(threads), None))


class Exit(NamedTuple):
    author: Author
    status: int
    log: Log


class Event(NamedTuple):
    author: Author
    stall: int
    kind: str  # began, cleared, failed or ended
    waited: float
    ask: int | None  # The id of the request whose dumps belong to this stall.
    missing: tuple[int, ...]  # dead ranks, in an event that `run` wrote


def _seconds(record: Record, key: str) -> float:
    return (optional(record, key, int) or 0) / 1000


def _where(record: Record) -> Frame | None:
    return intern(sites.read_where(record))


def _thread(record: Record) -> Thread:
    python_stack = intern(tuple(map(sites.read_frame, listed(record, "python_stack"))))
    native_stack = intern(tuple(map(sites.read_native_frame, listed(record, "native_stack"))))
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


def _is_python(library: str) -> bool:
    return "python" in library.rpartition("/")[2]


def _with_lines(thread: Thread, time: float) -> Thread:
    lines = intern(tuple(native_lines.of_stack(thread.native_stack, time)))
    return thread._replace(where=thread.where or next(iter(lines), None), source_stack=lines)


def read_process(record: Record, time: float) -> Process:
    threads = [_thread(thread) for thread in listed(record, "threads")]
    libraries = (frame.library for thread in threads for frame in thread.native_stack)
    if not any(thread.python_stack for thread in threads) and not any(map(_is_python, libraries)):
        threads = [_with_lines(thread, time) for thread in threads]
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
        launch=optional(record, "launch", int),
        pid_namespace=optional(record, "pid_namespace", int),
    )


class Journal:
    """The watchdogs' records, each process's in the order in which it wrote them."""

    def __init__(self) -> None:
        self.watchers: list[Author] = []
        self.dumps: list[Dump] = []
        self.events: list[Event] = []
        # These three have the latest of each process.
        self.exits: dict[ProcessKey, Exit] = {}
        self.logs: dict[ProcessKey, tuple[Author, Log]] = {}
        self.idle: dict[ProcessKey, Dump] = {}  # unless it has made progress since
        self._children: dict[tuple[ProcessKey, int], list[Process]] = {}

    def has_evidence(self) -> bool:
        """Whether any watchdog has done more than start and stop."""
        return bool(self.dumps or self.events or self.logs or self.idle)

    def add(self, record: Record) -> None:
        """Raises ValueError for a damaged record."""
        kind, author = required(record, "type", str), _author(record)
        process = author.process
        if kind == "watch":
            self.watchers.append(author)
            self.exits.pop(process, None)
        elif kind == "exit":
            log = self._read_log(Reader(record, author.time), author)
            self.exits[process] = Exit(author, required(record, "status", int), log)
        elif kind == "calls":
            self._read_log(Reader(record, author.time), author)
        elif kind == "progress":
            self.idle.pop(process, None)
        elif kind == "stall":
            stall, event = required(record, "stall", int), required(record, "event", str)
            waited, ask = _seconds(record, "waited_ms"), optional(record, "ask", int)
            missing = tuple(
                required({"rank": rank}, "rank", int) for rank in listed(record, "missing")
            )
            self.events.append(Event(author, stall, event, waited, ask, missing))
        elif kind == "child":
            child = read_process(required(record, "process", dict), author.time)._replace(
                forked_at=optional(record, "forked_at", str),
                through=optional(record, "through", str),
            )
            key = (author.process, required(record, "dump", int))
            self._children.setdefault(key, []).append(child)
        elif kind == "dump":
            dump = self._dump(record, author)
            if dump.reason == "idle":
                self.idle[process] = dump
            else:
                self.dumps.append(dump)

    def _read_log(self, reader: Reader, author: Author) -> Log:
        log = reader.log()
        if log.calls:
            self.logs[author.process] = author, log
        return log

    def _dump(self, record: Record, author: Author) -> Dump:
        wait, process = optional(record, "waiting", dict), optional(record, "process", dict)
        reader = Reader(record, author.time)
        waiting, awaited = read_call(wait, author.time) if wait else None, reader.rows("awaited")
        if waiting and awaited and awaited[-1][:2] == waiting[:2]:  # The wait has the exact line.
            live = {"where": waiting.where, "source": waiting.source, "label": waiting.label}
            waiting = intern(awaited[-1]._replace(**live))  # type: ignore[arg-type]
        if waiting and waiting.group:  # A loop of polls can wait for other calls besides.
            awaited = (waiting, *(call for call in awaited if call != awaited[-1]))
        activity = optional(record, "activity", str)
        children = self._children.pop((author.process, required(record, "dump", int)), ())
        return Dump(
            author=author,
            stall=optional(record, "stall", int),
            ask=optional(record, "ask", int),
            limit=_seconds(record, "limit_ms") or None,
            quiet=_seconds(record, "quiet_ms"),
            activity=activity if activity in _ACTIVITIES else None,
            is_overdue=bool(optional(record, "overdue", bool)),
            waiting=waiting,
            waited=_seconds(wait or {}, "waited_ms"),
            awaited=awaited,
            log=self._read_log(reader, author),
            reason=optional(record, "reason", str),
            thread=optional(record, "thread", int),
            deaths=tuple(map(_death, listed(record, "deaths"))),
            horovod_missing=optional(record, "horovod_missing", str),
            process=read_process(process, author.time) if process else None,
            children=tuple(children),
        )

    def extend(self, other: Journal) -> None:
        for author in other.watchers:
            self.exits.pop(author.process, None)
            self.idle.pop(author.process, None)
        self.watchers += other.watchers
        self.dumps += other.dumps
        self.events += other.events
        self.exits.update(other.exits)
        self.logs.update(other.logs)
        self.idle.update(other.idle)
