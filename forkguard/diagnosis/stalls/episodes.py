"""Groups dumps by the stall that they belong to, without comparing the clocks of two hosts."""

from __future__ import annotations

from typing import Iterable, Iterator, NamedTuple

from forkguard.diagnosis.grouping import group_by
from forkguard.records.dumps import Dump, Event, Journal, ProcessKey

_SHORTEST_STALL_AT_STOP = 2.0  # as in csrc/stalls/rules.h
STOPPED, IDLE = -1, -2  # in place of a stall's number


class Episode(NamedTuple):
    """What was recorded about one stall."""

    dumps: dict[int, Dump]  # by rank
    world_size: int
    outcome: str  # open, cleared, failed, stopped by SIGTERM, or ended by --kill-on-stall
    waited: float
    began: float  # by the clock of the rank that announced it
    dead_ranks: frozenset[int]  # that `run` found, when no rank waits in a call
    unranked: tuple[Dump, ...] = ()  # of processes that are no ranks


def _priority(dump: Dump) -> tuple[bool, int, bool]:
    """A wrapper or an outer launcher can have the same rank number as the real rank."""
    return dump.author.takes_part, dump.author.world_size or 0, dump.activity is not None


def _is_complete(dump: Dump) -> bool:
    """A partial dump, or one taken from outside, does not say whether the rank is working."""
    return bool(dump.waiting or dump.activity)


def by_rank(dumps: Iterable[Dump], *, newest: bool) -> dict[int, Dump]:
    """Choose one dump of each process, and one process of each rank."""
    by_process: dict[ProcessKey, Dump] = {}
    for dump in dumps:
        kept = by_process.get(dump.author.process)
        if kept and _is_complete(kept):
            replaces = newest and _is_complete(dump)
        else:
            replaces = not kept or newest or not dump.waiting
        if replaces:
            by_process[dump.author.process] = dump
    chosen: dict[int, Dump] = {}
    for dump in by_process.values():
        rank = dump.author.rank
        if rank is None and dump.author.takes_part:
            rank = 0  # A job of one process has no launcher.
        if rank is not None and (rank not in chosen or _priority(dump) > _priority(chosen[rank])):
            chosen[rank] = dump
    return chosen


def episode_of(dumps: list[Dump], events: list[Event]) -> Episode:
    kinds = {event.kind for event in events}
    outcome = next((kind for kind in ("ended", "cleared", "failed") if kind in kinds), "open")
    chosen = by_rank(dumps, newest=outcome in ("open", "ended"))
    authors = [*(dump.author for dump in chosen.values()), *(event.author for event in events)]
    sizes = [author.world_size or 0 for author in authors if author.takes_part]
    sizes = sizes or [author.world_size or 0 for author in authors]
    size = max(sizes, default=0) or max(chosen, default=0) + 1
    waits = [*(event.waited for event in events), *(dump.waited for dump in chosen.values())]
    began = [event.author.time - event.waited for event in events]
    began += [dump.author.time - dump.waited for dump in dumps[:1]]
    return Episode(
        dumps={rank: dump for rank, dump in chosen.items() if rank < size},
        world_size=size,
        outcome=outcome,
        waited=max(waits, default=0.0),
        began=began[0],
        dead_ranks=frozenset(rank for event in events for rank in event.missing),
        unranked=tuple({d.author.process: d for d in dumps if d.author.rank is None}.values()),
    )


def _at_stop(journal: Journal) -> Iterator[Episode]:
    """Each rank dumps by itself when it gets SIGTERM."""
    stopped = (dump for dump in journal.dumps if dump.reason == "stop")
    for dumps in group_by(stopped, lambda dump: dump.author.launch).values():
        if any(dump.waited >= _SHORTEST_STALL_AT_STOP for dump in dumps):
            dumps.sort(key=lambda dump: -dump.waited)
            yield episode_of(dumps, [])._replace(outcome="stopped")


def _without_progress(journal: Journal) -> Iterator[Episode]:
    """Each process dumps by itself when it has been idle for the limit."""
    finished = {process for process, end in journal.exits.items() if not end.status}
    dumps = [dump for process, dump in journal.idle.items() if process not in finished]
    if not dumps:
        return
    records = episode_of(dumps, [])
    ranks = {author.rank: author.process for author in journal.watchers}
    if records.dumps:
        others = (rank for rank in range(records.world_size) if rank not in records.dumps)
        is_idle = all(ranks.get(rank) in finished for rank in others)
    else:
        ended = journal.exits.keys() | journal.idle.keys()
        is_idle = all(author.process in ended for author in journal.watchers)
    if is_idle:
        limit = dumps[0].limit or 0.0
        yield records._replace(waited=limit, began=records.began - limit)


def _announced(journal: Journal) -> Iterator[tuple[int, Episode]]:
    """Yield each stall with its number, which is the same on all ranks that share a directory."""
    events = group_by(journal.events, lambda event: event.stall)
    stall_of_ask = {event.ask: event.stall for event in journal.events if event.ask}
    dumps: dict[int, list[Dump]] = {}
    last_stall_of: dict[ProcessKey, int] = {}
    for dump in journal.dumps:
        stall = stall_of_ask.get(dump.ask or 0) if dump.stall is None else dump.stall
        if stall is not None:
            dumps.setdefault(stall, []).append(dump)
            last_stall_of[dump.author.process] = max(
                stall, last_stall_of.get(dump.author.process, 0)
            )
    for stall in sorted({*events, *dumps}):
        own = events.get(stall, [])
        records = episode_of(dumps.get(stall, []), own)
        # A rank that arrives late announces the same wait again. Prefer those later dumps.
        is_superseded = any(last_stall_of.get(event.author.process, 0) > stall for event in own[:1])
        if records.outcome != "open" or not is_superseded:
            yield stall, records


def numbered(journal: Journal) -> Iterator[tuple[int, Episode]]:
    announced = list(_announced(journal))
    yield from announced
    yield from ((STOPPED, records) for records in _at_stop(journal))
    if all(records.outcome == "cleared" for _, records in announced[-1:]):
        yield from ((IDLE, records) for records in _without_progress(journal))
