"""Where every process of a running job is now."""

from __future__ import annotations

import os
import time
from typing import Iterator, Sequence

from forkguard._util import processes
from forkguard._util.text import counted, ranks_phrase
from forkguard.diagnosis.coverage import coverage_notes, coverage_of, without_outer_tasks
from forkguard.diagnosis.stalls import live, stacks
from forkguard.diagnosis.stalls.model import Snapshot
from forkguard.diagnosis.stalls.recorded import is_alive_here
from forkguard.records import runs
from forkguard.records.dumps import Dump, Journal
from forkguard.records.reader import Header, RecordFile
from forkguard.records.tail import FileFollower

_FLAG = "start the job with forkguard run --watch (or --stall-after)"


def _newest_of_each_process(files: Sequence[RecordFile]) -> dict[RecordFile, Header]:
    """An exec begins a new file."""
    pairs = [(file, file.header) for file in files if file.header and not file.unguarded]
    pairs.sort(key=lambda pair: pair[1].time)
    return dict({header.identity: (file, header) for file, header in pairs}.values())


def _is_watched(file: RecordFile) -> bool:
    return bool(file.journal and file.journal.watchers)


def _may_answer(file: RecordFile, header: Header) -> bool:
    if not (file.journal and file.journal.watchers) or file.journal.exits:
        return False
    return is_alive_here(file) or not processes.is_here(header.identity[0])


def answers(run: runs.Run, files: Sequence[RecordFile], patience: float) -> tuple[int, list[Dump]]:
    """Ask the watchdogs. Return the request's number, and what came back in time."""
    newest = _newest_of_each_process(files)
    awaited = {
        FileFollower(file.path, from_end=True): header.run or run.id
        for file, header in newest.items()
        if _may_answer(file, header)
    }
    tokens = {run_id: live.ask(run._replace(id=run_id)) for run_id in set(awaited.values())}
    dumps: list[Dump] = []
    deadline = time.monotonic() + patience
    while awaited and time.monotonic() < deadline:
        time.sleep(0.1)
        for follower, run_id in list(awaited.items()):
            follower.read()
            journal = follower.file.journal
            # A later request, by somebody else, may have overwritten ours.
            own = [d for d in journal.dumps if (d.ask or 0) >= tokens[run_id]] if journal else []
            if own or (journal and journal.exits):
                dumps += own[-1:]
                del awaited[follower]
    return tokens.get(run.id, 0), dumps


def _from_outside(newest: dict[RecordFile, Header], answered: list[Dump]) -> list[Dump]:
    local = [dump for dump in answered if processes.is_here(dump.author.host)]
    seen = {dump.author.pid for dump in local}
    seen |= {child.pid for dump in local for child in dump.children}
    alive = {header.identity[1]: header for file, header in newest.items() if is_alive_here(file)}
    table, journal = processes.everyone(), Journal()
    # A rank takes its children along. A launcher does not: they are other ranks.
    for pid in sorted(alive, key=lambda pid: (alive[pid].rank is None, alive[pid].time)):
        if pid in seen or pid == os.getpid():
            continue
        header = alive[pid]
        own = live.children_of(header, table)
        if any(child in alive and alive[child].rank != header.rank for child in own):
            own = []
        own = [child for child in own if child not in seen and child != os.getpid()]
        seen.update(own)
        for record in live.look_from_outside(header, own):
            journal.add(record)
    return journal.dumps


def _whose(headers: list[Header]) -> str:
    ranks = {header.rank for header in headers if header.rank is not None}
    return ranks_phrase(ranks) if ranks else counted(len(headers), "process")


def _notes(newest: dict[RecordFile, Header], dumps: list[Dump]) -> Iterator[str]:
    shown_ranks = {dump.author.rank for dump in dumps}
    absent = {
        file: h for file, h in newest.items() if h.rank not in shown_ranks and h.rank is not None
    }
    absent = absent if dumps else newest
    watched_ranks = {header.rank for file, header in absent.items() if _is_watched(file)}
    ended: list[Header] = []
    silent: list[Header] = []
    unwatched: list[Header] = []
    for file, header in absent.items():
        if header.rank in watched_ranks and not _is_watched(file):
            continue
        if processes.is_here(header.identity[0]) or (file.journal and file.journal.exits):
            ended.append(header)
        else:
            (silent if _is_watched(file) else unwatched).append(header)
    if unwatched:
        yield f"Cannot reach {_whose(unwatched)} from this host: run this on theirs, or {_FLAG}."
    if silent:
        yield f"No answer came from {_whose(silent)}: ended, frozen, or on a lost host."
    if ended:
        yield f"Ended already: {_whose(ended)}."
    hidden = [dump for dump in dumps if dump.process and dump.process.obstacle and not dump.ask]
    if hidden:
        yield f"This system hides the memory of {counted(len(hidden), 'process')} from us: {_FLAG}."


def _each_process_once(dumps: list[Dump]) -> Iterator[Dump]:
    """A launcher's watchdog portrays the ranks too, and their children."""
    shown = {dump.author[:2] for dump in dumps}
    for dump in sorted(dumps, key=lambda dump: dump.author.rank is None):
        host = dump.author.host
        own = tuple(child for child in dump.children if (host, child.pid) not in shown)
        shown.update((host, child.pid) for child in own)
        yield dump._replace(children=own)


def take(run: runs.Run, files: Sequence[RecordFile], patience: float) -> Snapshot:
    newest = _newest_of_each_process(files)
    inner = set(without_outer_tasks(files))
    outer = {header.identity[:2] for file, header in newest.items() if file not in inner}
    dumps = answers(run, files, patience)[1]
    spoken_for = {dump.author.rank for dump in dumps if dump.author.takes_part}
    portraits = _from_outside(newest, dumps)
    # A rank's fork server, or its wrapper, goes by the same number.
    outer |= {dump.author[:2] for dump in portraits if dump.author.rank in spoken_for}
    dumps += portraits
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
