"""Reads record files. A damaged line is skipped and counted, and the rest is still read."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import stat
from os import lstat  # Bound now, because a test under the pytest plugin may mock os.lstat.
from typing import TYPE_CHECKING, BinaryIO, Collection, Iterable, Iterator, NamedTuple

from forkguard._util import progress, trusted_paths
from forkguard._util.files import read
from forkguard.errors import InputError
from forkguard.records import kept_lines, sites
from forkguard.records.runs import Run, layout, names, user_directories
from forkguard.records.sites import ForkEvent, Frame, Record, optional, required

if TYPE_CHECKING:
    from forkguard.records.dumps import Journal
    from forkguard.records.ends import Ends
    from forkguard.records.trips import Trip

_WATCHDOG_KINDS = ("watch", "dump", "child", "stall", "exit", "calls", "progress")
_END_KINDS = ("end", "death", "stop", "exception", "job", "left")
_TIMELINE_KINDS = ("fabric", "assume", "death")
_MOST_TIMELINE_RECORDS = 1024  # The shim writes a few hundred at most.
LONGEST_LINE = 1 << 20  # The shim writes at most 96 KiB.
_LARGEST_FILE = 256 << 20
_MOST_LINES = 1_000_000  # The shim writes at most about a third of this.
_MOST_DAMAGED_LINES = 10_000
_MOST_ENTRIES = 2_000_000
_EMPTY = "it is empty; the disk may have been full"


class Unguarded(NamedTuple):
    """A program that ran without the shim."""

    program: str
    reason: str
    is_helper: bool  # A child that a guarded process started, not the command or a rank itself.
    cause: str = ""  # "env removed LD_PRELOAD before its execvp of /usr/bin/python3"


class Header(NamedTuple):
    """The first record of a file, which describes its process."""

    run: str | None
    time: float
    identity: tuple[str, int, int | None]  # host, pid and start time, which an exec keeps
    rank: int | None
    world_size: int | None
    program: str
    launchers: tuple[str, ...] = ()  # the innermost first
    tag: str | None = None  # identifies the pytest process that it descends from
    parent_pid: int | None = None
    ancestors: tuple[tuple[int, str], ...] = ()  # pids and names, the parent first
    is_python: bool = False
    is_forked: bool = False
    is_rank: bool = False  # the first process of its rank
    pid_namespace: int | None = None  # only of such a process, and of the job's first
    job: str | None = None
    uid: int | None = None
    script: str | None = None

    @property
    def lineage(self) -> set[tuple[str, int]]:
        """The hosts and pids of its known ancestors."""
        pids = (self.parent_pid, *(pid for pid, _ in self.ancestors))
        return {(self.identity[0], pid) for pid in pids if pid}


class JobHints(NamedTuple):
    """Hints that an unguarded program is the training job, and not a tool that the job runs."""

    kind: str = "tool"  # or python, or launcher: what its command or its script runs
    is_rank: bool = False  # A launcher started it, directly or through an exec.
    has_rank: bool = False  # Its environment names a rank.
    is_by_exec: bool = False  # If False, it was spawned, and the record has its parent's pid.


class TimelineRecord(NamedTuple):
    """An event for the HTML timeline."""

    time: float
    kind: str  # loaded, armed, assumed or death
    subject: str  # the library or the profile
    place: Frame | str | None
    pid: int = 0
    signal: int = 0


def _timeline_record(record: Record, kind: str) -> TimelineRecord:
    time = required(record, "time_us", int) / 1e6
    if kind == "assume":
        return TimelineRecord(time, "assumed", record["profile"], record.get("hazard_from"))
    if kind == "death":
        pid, signal = required(record, "pid", int), required(record, "signal", int)
        return TimelineRecord(time, kind, "", optional(record, "forked_at", str), pid, signal)
    library = f"{required(record, 'name', str)} {optional(record, 'version', str) or ''}".strip()
    where = None if record.get("before_install") else optional(record, "where", dict)
    return TimelineRecord(
        time, required(record, "event", str), library, sites.read_frame(where) if where else None
    )


def _cause(record: Record, program: str) -> str:
    caller, change, call = (optional(record, key, str) for key in ("caller", "change", "call"))
    return f"{caller} {change} before its {call} of {program}" if caller and change else ""


class RecordFile:
    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(path)
        self.header: Header | None = None
        self.unguarded: Unguarded | None = None
        self.hints = JobHints()
        self.has_job_library = False  # It has loaded MPI, a framework or a fabric.
        self.has_joined = False  # torch.distributed has given it a rank, which the header now has.
        self.rendezvous_port: int | None = None
        self.is_renumbered = False  # That is not the rank that it started with.
        self.events: dict[int, ForkEvent] = {}
        self.replaced_pid: tuple[str, int] | None = None  # host and pid of what it replaced
        self.world_size = self.unlisted_forks = 0
        self.has_lost_danger = False
        self.fork_failures: list[ForkEvent] = []
        self.restarts: list[ForkEvent] = []
        self.trips: list[Trip] = []
        self.withdrawals: dict[int, float] = {}  # when each child moved again, by Trip.child
        self.timeline_records: list[TimelineRecord] = []
        self.journal: Journal | None = None  # what a watchdog wrote
        self.run: str | None = None
        self.assumed: str | None = None
        self.has_reached_hazard = False
        self.settings: set[str] = set()
        self.damaged_lines: list[int] = []
        self.obstacle: str | None = None  # why the file, or the rest of it, was not read
        self.is_past_limit = False

    @functools.cached_property
    def ends(self) -> Ends:
        from forkguard.records.ends import Ends  # A short job that succeeds never needs it.

        return Ends()

    def add(self, record: Record) -> None:
        """Raise ValueError for a damaged record. Ignore an unknown type: it may be newer."""
        kind = required(record, "type", str)
        if kind in ("process", "unguarded"):
            self._add_header(record, kind)
        elif kind == "fork":
            self.events[required(record, "site", int)] = sites.read_event(record)
            self.world_size = optional(record, "world_size", int) or 0
        elif kind == "rank" and self.header:
            self._add_rank(record, self.header)
        elif kind == "mishap":
            self.fork_failures.append(sites.read_fork_failure(record))
        elif kind == "restart":
            self.restarts.append(sites.read_event(record))
        elif kind == "trip":
            from forkguard.records import trips  # Seldom needed.

            self.trips.append(trips.read(record))
        elif kind == "withdrawn":
            self.withdrawals[required(record, "child", int)] = (
                required(record, "time_us", int) / 1e6
            )
        elif kind in _END_KINDS:
            self.ends.add(record, kind)
        elif kind in _WATCHDOG_KINDS:
            self._add_to_journal(record)
        elif kind == "assume":
            self.assumed = required(record, "profile", str)
            self.has_reached_hazard |= bool(optional(record, "hazard_from", str))
        elif kind in ("library", "fabric"):
            self.has_job_library = True
        elif kind == "observer":
            self.run = required(record, "run", str)
        elif kind == "unlisted":
            self.unlisted_forks = required(record, "count", int)
        elif kind == "count":
            self._add_count(record)
        elif kind == "setting":
            self.settings.add(f"{required(record, 'name', str)}={required(record, 'value', str)}")
        is_shown = kind in _TIMELINE_KINDS and (kind != "death" or record.get("signal"))
        if is_shown and len(self.timeline_records) < _MOST_TIMELINE_RECORDS:
            self.timeline_records.append(_timeline_record(record, kind))

    def _add_to_journal(self, record: Record) -> None:
        if self.journal is None:
            from forkguard.records.dumps import Journal  # Slow to import, and seldom needed.

            self.journal = Journal()
        self.journal.add(record)

    def _add_header(self, record: Record, kind: str) -> None:
        version = required(record, "format", int)
        if version > layout.RECORD_FORMAT:
            self.obstacle = f"it has format {version}, which needs a newer forkguard"
            return
        host, pid = required(record, "host", str), required(record, "pid", int)
        program = optional(record, "program", str) or "?"
        if kind == "unguarded":
            is_helper = bool(optional(record, "is_helper", bool))
            reason = required(record, "reason", str)
            self.unguarded = Unguarded(program, reason, is_helper, _cause(record, program))
            self.hints = JobHints(
                optional(record, "kind", str) or "tool",
                bool(optional(record, "is_rank", bool)),
                bool(optional(record, "has_rank", bool)),
                "exec" in (optional(record, "call", str) or "exec"),
            )
            self.replaced_pid = None if is_helper else (host, pid)
        self.run = optional(record, "run", str)
        self.assumed = optional(record, "assume", str)
        self.header = Header(
            run=self.run,
            time=required(record, "time_us", int) / 1e6,
            identity=(host, pid, optional(record, "start_ticks", int)),
            rank=optional(record, "rank", int),
            world_size=optional(record, "world_size", int),
            program=program,
            launchers=tuple(map(str, optional(record, "launchers", list) or ())),
            tag=optional(record, "tag", str),
            parent_pid=optional(record, "parent_pid", int),
            ancestors=tuple(
                (required(one, "pid", int), optional(one, "name", str) or "?")
                for one in optional(record, "ancestors", list) or ()
            ),
            is_python=bool(optional(record, "python", str))
            or "python" in os.path.basename(program),
            is_forked=bool(optional(record, "forked", bool)),
            is_rank=bool(optional(record, "is_rank", bool)),
            pid_namespace=optional(record, "pid_namespace", int),
            job=optional(record, "job", str),
            uid=optional(record, "uid", int),
            script=optional(record, "script", str),
        )

    def _add_rank(self, record: Record, header: Header) -> None:
        self.header = header._replace(
            rank=required(record, "rank", int),
            world_size=required(record, "world_size", int),
            is_rank=required(record, "is_rank", bool),
            pid_namespace=optional(record, "pid_namespace", int),
        )
        self.has_joined = self.has_job_library = True
        self.is_renumbered |= self.header.rank != header.rank
        self.rendezvous_port = optional(record, "port", int)

    def _add_count(self, record: Record) -> None:
        site, count = required(record, "site", int), required(record, "count", int)
        if site not in self.events:
            return  # The site's own record is damaged, or the site is a restart.
        is_exact = required(record, "exact", bool)
        self.events[site] = self.events[site]._replace(count=count, count_is_exact=is_exact)


def bounded_lines(file: BinaryIO) -> Iterator[bytes]:
    """Yield each line, truncated to LONGEST_LINE."""
    while line := file.readline(LONGEST_LINE):
        yield line
        while len(line) == LONGEST_LINE and not line.endswith(b"\n"):
            line = file.readline(LONGEST_LINE)


def open_nonblocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # Opening a FIFO would otherwise block.


def _exceeded_limit(file: BinaryIO, size: int) -> str | None:
    if size > _LARGEST_FILE:
        return f"it is larger than {_LARGEST_FILE >> 20} MiB"
    chunks = iter(lambda: file.read(1 << 20), b"") if size > _MOST_LINES else ()
    lines = sum(chunk.count(b"\n") for chunk in chunks)
    file.seek(0)
    return f"it has more than {_MOST_LINES:,} lines" if lines > _MOST_LINES else None


def _read_lines(file: BinaryIO, result: RecordFile) -> str | None:
    """Return the limit that stopped the reading, if any."""
    for number, line in enumerate(bounded_lines(file), 1):
        try:
            if line.strip():
                result.add(json.loads(line))
        except (ValueError, RecursionError):
            if len(result.damaged_lines) == _MOST_DAMAGED_LINES:
                return f"it has more than {_MOST_DAMAGED_LINES:,} damaged lines"
            result.damaged_lines.append(number)
        if result.obstacle:
            break
    return None


def read_file(path: str) -> RecordFile:
    result = RecordFile(path)
    try:
        with open(path, "rb", opener=open_nonblocking) as file:
            status = os.fstat(file.fileno())
            is_file = stat.S_ISREG(status.st_mode)
            limit = is_file and (_exceeded_limit(file, status.st_size) or _read_lines(file, result))
        if limit:
            result.obstacle, result.is_past_limit = limit, True
    except OSError as error:
        result.obstacle = error.strerror
    has_content = result.header or result.run or result.events or result.damaged_lines
    if not (has_content or result.obstacle):
        is_empty = is_file and status.st_size == 0
        result.obstacle = _EMPTY if is_empty else "it is not a forkguard record file"
    return result


def is_untrusted(path: str) -> bool:
    """Whether another user has put this file into a world-writable directory."""
    directory = os.path.dirname(path)
    try:
        entry = lstat(path)
        if entry.st_uid in (0, os.geteuid()):
            return False
        return trusted_paths.is_planted(entry, os.stat(directory), directory)
    except OSError:
        return False


def _read_counter(path: str) -> RecordFile:
    """After a first line that names the format, each line is a number of forks."""
    result = RecordFile(path)
    with contextlib.suppress(OSError), open(path, "rb", opener=open_nonblocking) as file:
        if os.fstat(file.fileno()).st_size <= _LARGEST_FILE:
            numbers = (
                line for line in bounded_lines(file) if len(line) < 19 and line[:-1].isdigit()
            )
            result.unlisted_forks = sum(map(int, numbers))
    return result


def _read_user_directory(path: str, marker: names.Name) -> list[RecordFile]:
    """Follow a .moved marker to the records that a process wrote after it changed its user."""
    directory = user_directories.path_of(marker)
    if user_directories.is_here(marker):
        with contextlib.suppress(OSError):
            listed = [
                n.text for n in names.of_run(directory, marker.run or "", 0) if n.user is None
            ]
            return _read_files(directory, listed)
    missing = RecordFile(path)
    missing.run = marker.run
    missing.obstacle = f"it stands for {directory} on {marker.host}, which is not here"
    return [missing]


def _read_files(directory: str, listed: Iterable[str]) -> list[RecordFile]:
    is_world_writable = os.stat(directory).st_mode & stat.S_IWOTH
    files: dict[str, RecordFile] = {}
    file_names = sorted(listed)
    for path in (os.path.join(directory, text) for text in file_names if text.endswith(".lines")):
        if not is_untrusted(path):
            kept_lines.load(path)
    for done, text in enumerate(file_names):
        progress.tell(directory, done, len(file_names))
        name, path = names.parse(text), os.path.join(directory, text)
        stem, extension = os.path.splitext(path)
        if not (name or extension == ".jsonl") or not os.path.isfile(path):
            continue
        if is_world_writable and is_untrusted(path):
            if name:
                files[path] = RecordFile(path)
                files[path].obstacle = "it is another user's, in a world-writable directory"
        # Check the content of other .jsonl files: they may be the job's own, or renamed records.
        elif extension == ".jsonl" and (name or b'"time_us"' in read(path, 256)):
            file = read_file(path)
            if not file.obstacle or os.path.exists(path):  # Some are deleted at exit.
                files[stem] = file
        elif extension == ".lost":
            files.setdefault(stem, RecordFile(path)).has_lost_danger = True
        elif extension == ".count":
            files[path] = _read_counter(path)
        elif name and name.user is not None:
            files.update((f.path, f) for f in _read_user_directory(path, name))
    return list(files.values())


@contextlib.contextmanager
def reading(directory: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read records in {directory!r}: {error.strerror}") from None


def read_directory(directory: str, only_runs: Collection[str] = ()) -> list[RecordFile]:
    """With `only_runs`, skip the files whose names show them to be of other runs."""
    with reading(directory), os.scandir(directory) as entries:
        listed = [entry.name for entry in itertools.islice(entries, _MOST_ENTRIES)]
        if next(entries, None):
            raise OSError(None, f"it has more than {_MOST_ENTRIES:,} entries")
        if only_runs:
            listed = [text for text in listed if names.run_in(text) in (None, *only_runs)]
        return _read_files(directory, listed)


def read_named(directory: str, listed: Iterable[names.Name]) -> list[RecordFile]:
    with reading(directory):
        return _read_files(directory, [name.text for name in listed])


def read_run(run: Run) -> list[RecordFile]:
    """Read one run's files without opening those of other runs."""
    with reading(run.directory):
        return read_named(run.directory, names.of_run(run.directory, run.id, run.joined))
