"""Finds the stalls in a run's record files."""

from __future__ import annotations

from typing import Iterator, Sequence

from forkguard._util import processes
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import episodes, wording
from forkguard.diagnosis.stalls.states import History
from forkguard.records.dumps import Journal
from forkguard.records.reader import RecordFile
from forkguard.records.sites import ForkEvent


def is_alive_here(file: RecordFile) -> bool:
    if not file.header:
        return False
    host, pid, start_ticks = file.header.identity
    return processes.is_here(host) and processes.is_alive(pid, start_ticks)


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
        if event.action == "aborted" or (event.verdict == "will-abort" and has_gone_ahead):
            yield event


def _history(files: Sequence[RecordFile], journal: Journal) -> History:
    watched: dict[int, RecordFile] = {}
    for file in _oldest_first(files):
        for author in file.journal.watchers if file.journal else ():
            if author.rank is not None:
                watched[author.rank] = file
    exits = {
        rank: file.header and journal.exits.get(file.header.identity[:2])
        for rank, file in watched.items()
    }
    restarts = (event for file in files for event in file.restarts)
    return History(
        watched=frozenset(watched),
        alive=frozenset(rank for rank, file in watched.items() if is_alive_here(file)),
        exits={rank: exit_record for rank, exit_record in exits.items() if exit_record},
        fatal_forks={rank: fork for rank, file in watched.items() for fork in _fatal_forks(file)},
        restarts={
            event.rank: event
            for event in restarts
            if event.rank is not None and event.action in ("logged", "allowed")
        },
    )


def findings(files: Sequence[RecordFile]) -> list[Finding]:
    by_run = group_by(files, lambda file: file.run)
    # Each run numbers its stalls from 1.
    return [found for same in by_run.values() for found in StallCache().findings(same)]


class StallCache:
    """The stalls of one running job. A stall that is over is diagnosed once and then dropped from
    memory, so that the thousandth stall costs no more than the first."""

    def __init__(self) -> None:
        self._earlier: list[Finding] = []
        self._dropped: set[int | None] = set()

    def _drop_from(self, files: Sequence[RecordFile]) -> None:
        for journal in (file.journal for file in files if file.journal):
            journal.dumps = [dump for dump in journal.dumps if dump.stall not in self._dropped]
            journal.events = [event for event in journal.events if event.stall not in self._dropped]

    def findings(self, files: Sequence[RecordFile], newest: int = 0) -> list[Finding]:
        self._drop_from(files)
        journal = journal_of(files)
        if not (journal.events or journal.dumps):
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
