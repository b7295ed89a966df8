"""Sorts a run's logs by the launch that they belong to. A run may start many jobs."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from forkguard.diagnosis.grouping import group_by
from forkguard.records.calls import Log
from forkguard.records.dumps import Author, Journal, ProcessKey


class Launch(NamedTuple):
    logs: dict[int, Log]
    world_size: int
    finished: frozenset[int]  # the ranks that exited with status 0


def _have_overlapped(authors: list[Author], starts: dict[ProcessKey, float]) -> bool:
    pairs = zip(authors, authors[1:])
    return any(starts.get(later.process, 0) < earlier.time for earlier, later in pairs)


def of_journal(journal: Journal) -> Iterator[Launch]:
    """Jobs with one id are told apart by their order on each rank. If that fails, they are left
    out: comparing two programs would blame both."""
    starts = {author.process: author.time for author in journal.watchers}
    authors = [author for author, _ in journal.logs.values() if author.rank is not None]
    for (_, size), same in group_by(authors, lambda one: (one.launch, one.world_size)).items():
        by_rank = group_by(sorted(same, key=lambda one: one.time), lambda one: one.rank or 0)
        if len({len(own) for own in by_rank.values()}) > 1:
            continue
        if any(_have_overlapped(own, starts) for own in by_rank.values()):
            continue
        for job in zip(*by_rank.values()):
            ends = {one.rank or 0: journal.exits.get(one.process) for one in job}
            yield Launch(
                {one.rank or 0: journal.logs[one.process][1] for one in job},
                size or max(by_rank) + 1,
                frozenset(rank for rank, end in ends.items() if end and not end.status),
            )
