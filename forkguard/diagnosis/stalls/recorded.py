"""Finds the stalls, mismatches and stragglers in a run's record files."""

from __future__ import annotations

from typing import Hashable, Iterable, Iterator, Sequence

from forkguard._util import processes
from forkguard.diagnosis.calls import launches, mismatches, stragglers
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import episodes, wording, worlds
from forkguard.diagnosis.stalls.states import History
from forkguard.records.dumps import Journal
from forkguard.records.reader import RecordFile
from forkguard.records.sites import ForkEvent


def is_here(file: RecordFile) -> bool:
    """Whether its pid means the same process to us."""
    watchers = file.journal.watchers if file.journal else []
    is_shared = all(one.pid_namespace in (None, processes.pid_namespace()) for one in watchers)
    return bool(file.header and processes.is_here(file.header.identity[0]) and is_shared)


def is_alive_here(file: RecordFile) -> bool:
    return bool(file.header and is_here(file) and processes.is_alive(*file.header.identity[1:]))


def _oldest_first(files: Sequence[RecordFile]) -> list[RecordFile]:
    """Order matters only among the files of one process or rank, and those share a clock."""
    return sorted(files, key=lambda file: file.header.time if file.header else 0)


def journal_of(files: Sequence[RecordFile]) -> Journal:
    journal = Journal()
    for file in _oldest_first(files):
        if file.journal:
            journal.extend(file.journal)
    return journal


def _fatal_forks(file: RecordFile) -> Iterator[ForkEvent]:
    for event in file.events.values():
        has_gone_ahead = event.action in ("logged", "allowed")
        is_real = "assumed" not in event.assessment.conditions
        if event.action == "aborted" or (
            event.verdict == "will-abort" and has_gone_ahead and is_real
        ):
            yield event


def _history(files: Sequence[RecordFile], journal: Journal) -> History:
    watched: dict[int, RecordFile] = {}
    for file in _oldest_first(files):
        for author in file.journal.watchers if file.journal else ():
            if author.rank is not None:
                watched[author.rank] = file
    keys = {
        rank: file.journal.watchers[-1].process for rank, file in watched.items() if file.journal
    }
    restarts = (event for file in files for event in file.restarts)
    return History(
        watched=frozenset(watched),
        alive=frozenset(rank for rank, file in watched.items() if is_alive_here(file)),
        exits={rank: journal.exits[key] for rank, key in keys.items() if key in journal.exits},
        fatal_forks={rank: fork for rank, file in watched.items() for fork in _fatal_forks(file)},
        exceptions={
            rank: raised for rank, file in watched.items() for raised in file.ends.exceptions
        },
        restarts={
            event.rank: event
            for event in restarts
            if event.rank is not None and event.action in ("logged", "allowed")
        },
    )


def _each_once(by_world: Iterable[Iterable[Finding]]) -> list[Finding]:
    """A file that is in several worlds gives the same finding in each."""
    kept: list[Finding] = []
    for found in by_world:
        known = {(one.title, one.where, one.stall and one.stall.began) for one in kept}
        kept += [f for f in found if (f.title, f.where, f.stall and f.stall.began) not in known]
    return kept


def _of_run(files: Sequence[RecordFile]) -> Iterator[Finding]:
    stalls = StallCache().findings(files)
    yield from stalls
    explained = {found.comparison.number for found in stalls if found.comparison}
    slow = {rank for found in stalls if found.severity == "error" for rank in found.ranks}

    def of_calls(world: Sequence[RecordFile]) -> Iterator[Finding]:
        for launch in launches.of_journal(journal_of(world)):
            for found in mismatches.findings(launch):
                if not (
                    found.comparison and explained and found.comparison.number >= min(explained)
                ):
                    yield found
            yield from (one for one in stragglers.findings(launch) if slow.isdisjoint(one.ranks))

    yield from _each_once(map(of_calls, worlds.split(files).values()))


def findings(files: Sequence[RecordFile]) -> list[Finding]:
    by_run = group_by(files, lambda file: file.run)  # Each run numbers its stalls from 1.
    return [found for same in by_run.values() for found in _of_run(same)]


class StallCache:
    """The stalls of one running job, each among the ranks of its own world."""

    def __init__(self) -> None:
        self._worlds: dict[Hashable, _WorldCache] = {}

    def findings(self, files: Sequence[RecordFile], newest: int = 0) -> list[Finding]:
        parts = worlds.split(files)
        caches = [(self._worlds.setdefault(key, _WorldCache()), own) for key, own in parts.items()]
        return _each_once(cache.findings(own, newest, len(parts) > 1) for cache, own in caches)


class _WorldCache:
    """The stalls of one world. A stall that is over is diagnosed once and then dropped from
    memory, so that the thousandth stall costs no more than the first."""

    def __init__(self) -> None:
        self._earlier: list[Finding] = []
        self._dropped: set[int | None] = set()

    def _drop_from(self, files: Sequence[RecordFile]) -> None:
        for journal in (file.journal for file in files if file.journal):
            journal.dumps = [dump for dump in journal.dumps if dump.stall not in self._dropped]
            journal.events = [event for event in journal.events if event.stall not in self._dropped]

    def findings(self, files: Sequence[RecordFile], newest: int, has_others: bool) -> list[Finding]:
        self._drop_from(files)
        journal = journal_of(files)
        if has_others:
            worlds.drop_others_stalls([journal])
        if not (journal.events or journal.dumps or journal.idle):
            return self._earlier
        history, current = _history(files, journal), dict(episodes.numbered(journal))
        numbers = {*(dump.stall for dump in journal.dumps), *(e.stall for e in journal.events)}
        # A slow rank may still be writing about the stall before the newest.
        old = sorted(number for number in numbers if number and number < newest - 1)
        over = [n for n in old if n not in current or current[n].outcome != "open"]
        self._dropped.update(over)
        settled = [current.pop(number) for number in over if number in current]
        self._earlier = wording.findings(settled, history, self._earlier)
        return wording.findings(current.values(), history, self._earlier)
