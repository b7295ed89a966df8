"""Collects the current stacks of every process of a running job."""

from __future__ import annotations

import ctypes
import json
import os
import time
from typing import Iterable, Iterator, Sequence

from forkguard import installation
from forkguard._util import processes
from forkguard._util.process_table import ProcessTable
from forkguard._util.text import counted, ranks_phrase
from forkguard.diagnosis.coverage import coverage_notes, coverage_of, without_outer_tasks
from forkguard.diagnosis.stalls import control_files, stacks
from forkguard.diagnosis.stalls.model import Snapshot
from forkguard.diagnosis.stalls.recorded import is_alive_here, is_here
from forkguard.records import runs
from forkguard.records.dumps import Dump, Journal
from forkguard.records.reader import Header, RecordFile
from forkguard.records.runs.writing import make_record
from forkguard.records.tail import FileFollower

_FLAG = "start the job with forkguard run --watch (or --stall-after)"
_MAX_DUMP_BYTES = 1 << 17


def _newest_of_each_process(files: Sequence[RecordFile]) -> dict[RecordFile, Header]:
    """A process has several files if it has called exec."""
    pairs = [(file, file.header) for file in files if file.header and not file.unguarded]
    pairs.sort(key=lambda pair: pair[1].time)

    def key(file: RecordFile, header: Header) -> object:
        return header.identity, None if is_here(file) else header.rank  # in a container each

    return dict({key(*pair): pair for pair in pairs}.values())


def _is_watched(file: RecordFile) -> bool:
    return bool(file.journal and file.journal.watchers)


def _has_ended(file: RecordFile) -> bool:
    """For a process on another host, only an exit record shows this."""
    has_exit_record = bool(file.journal and file.journal.exits)
    return has_exit_record or (is_here(file) and not is_alive_here(file))


def collect_dumps(
    run: runs.Run, files: Sequence[RecordFile], timeout: float
) -> tuple[int, list[Dump]]:
    """Ask the watchdogs for dumps. Return the request's id, and the dumps that came in time."""
    newest = _newest_of_each_process(files)
    awaited = {
        FileFollower(file.path, from_end=True): header.run or run.id
        for file, header in newest.items()
        if _is_watched(file) and not _has_ended(file)
    }
    requests = {
        run_id: control_files.request_dumps(run._replace(id=run_id))
        for run_id in set(awaited.values())
    }
    dumps: list[Dump] = []
    deadline = time.monotonic() + timeout
    while awaited and time.monotonic() < deadline:
        time.sleep(0.1)
        for follower, run_id in list(awaited.items()):
            follower.read()
            journal = follower.file.journal
            # Another command's later request may have overwritten ours.
            own = [d for d in journal.dumps if (d.ask or 0) >= requests[run_id]] if journal else []
            if own or (journal and journal.exits):
                dumps += own[-1:]
                del awaited[follower]
    return requests.get(run.id, 0), dumps


def dump_from_outside(
    header: Header, children: Iterable[int], stall: int | None = None
) -> Iterator[dict[str, object]]:
    """Read a local process's memory, and yield the records that its watchdog would write."""
    shim = ctypes.CDLL(os.path.join(installation.package_directory() or "", installation.SHIM_NAME))
    pid = header.identity[1]
    author = {"pid": pid, "rank": header.rank, "world_size": header.world_size, "dump": 0}
    for target in (*children, pid):
        buffer = ctypes.create_string_buffer(_MAX_DUMP_BYTES)
        shim.forkguard_dump_threads(target, buffer, ctypes.c_size_t(len(buffer)))
        process = json.loads(buffer.value or b"{}")
        if process.get("pid") and target == pid:
            yield make_record("dump", **author, process=process, stall=stall)
        elif process.get("pid"):
            yield make_record("child", **author, process=process)


def _dump_the_rest(newest: dict[RecordFile, Header], answered: list[Dump]) -> list[Dump]:
    local = [dump for dump in answered if processes.is_here(dump.author.host)]
    seen = {dump.author.pid for dump in local}
    seen |= {child.pid for dump in local for child in dump.children}
    alive = {header.identity[1]: header for file, header in newest.items() if is_alive_here(file)}
    table, journal = ProcessTable(), Journal()
    # Dump a rank with its descendants, but not a launcher: its descendants are other ranks.
    for pid in sorted(alive, key=lambda pid: (alive[pid].rank is None, alive[pid].time)):
        if pid in seen or pid == os.getpid():
            continue
        header = alive[pid]
        own = table.descendants([pid])
        if any(child in alive and alive[child].rank != header.rank for child in own):
            own = []
        own = [child for child in own if child not in seen and child != os.getpid()]
        seen.update(own)
        for record in dump_from_outside(header, own):
            journal.add(record)
    return journal.dumps


def _describe(headers: list[Header]) -> str:
    ranks = {header.rank for header in headers if header.rank is not None}
    return ranks_phrase(ranks) if ranks else counted(len(headers), "process")


def _notes(newest: dict[RecordFile, Header], dumps: list[Dump]) -> Iterator[str]:
    shown_ranks = {dump.author.rank for dump in dumps}
    not_shown = {
        file: h for file, h in newest.items() if h.rank not in shown_ranks and h.rank is not None
    }
    not_shown = not_shown if dumps else newest
    watched_ranks = {header.rank for file, header in not_shown.items() if _is_watched(file)}
    ended: list[Header] = []
    silent: list[Header] = []
    unwatched: list[Header] = []
    for file, header in not_shown.items():
        if header.rank in watched_ranks and not _is_watched(file):
            continue
        if is_here(file) or (file.journal and file.journal.exits):
            ended.append(header)
        else:
            (silent if _is_watched(file) else unwatched).append(header)
    if unwatched:
        yield f"Cannot reach {_describe(unwatched)} from this host: run stacks there, or {_FLAG}."
    if silent:
        yield f"No answer came from {_describe(silent)}: ended, frozen, or on an unreachable host."
    if ended:
        yield f"Already ended: {_describe(ended)}."
    hidden = [dump for dump in dumps if dump.process and dump.process.obstacle and not dump.ask]
    if hidden:
        yield f"No permission to read the memory of {counted(len(hidden), 'process')}: {_FLAG}."


def _each_process_once(dumps: list[Dump]) -> Iterator[Dump]:
    """A launcher's watchdog also dumps the ranks and their children."""
    shown = {dump.author[:2] for dump in dumps}
    for dump in sorted(dumps, key=lambda dump: dump.author.rank is None):
        host = dump.author.host
        own = tuple(child for child in dump.children if (host, child.pid) not in shown)
        shown.update((host, child.pid) for child in own)
        yield dump._replace(children=own)


def take(run: runs.Run, files: Sequence[RecordFile], timeout: float) -> Snapshot:
    newest = _newest_of_each_process(files)
    inner = set(without_outer_tasks(files))
    outer = {header.identity[:2] for file, header in newest.items() if file not in inner}
    dumps = collect_dumps(run, files, timeout)[1]
    answered_ranks = {dump.author.rank for dump in dumps if dump.author.takes_part}
    from_outside = _dump_the_rest(newest, dumps)
    # A rank's fork server or wrapper script has the same rank number, but is not the rank.
    outer |= {dump.author[:2] for dump in from_outside if dump.author.rank in answered_ranks}
    dumps += from_outside
    dumps = [
        dump._replace(author=dump.author._replace(rank=None)) if dump.author[:2] in outer else dump
        for dump in dumps
    ]
    coverage = coverage_of(files)
    return Snapshot(
        directory=run.directory,
        ranks=tuple(sorted({dump.author.rank for dump in dumps if dump.author.rank is not None})),
        world_size=coverage.world_size,
        stacks=stacks.merged(_each_process_once(dumps)),
        notes=(*_notes(newest, dumps), *coverage_notes(files, coverage)),
    )
