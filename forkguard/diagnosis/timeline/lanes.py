"""What each rank did and when. Hosts' clocks may differ, so a rank is timed from its own start."""

from __future__ import annotations

import os
from typing import Iterable, Iterator, Mapping, Sequence

from forkguard._util.text import signal_name
from forkguard.diagnosis import trip_findings
from forkguard.diagnosis.calls.wording import shown
from forkguard.diagnosis.coverage import without_outer_tasks
from forkguard.diagnosis.fork_findings import severity_of
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import episodes, stacks
from forkguard.diagnosis.stalls.model import Stack
from forkguard.diagnosis.stalls.recorded import journal_of
from forkguard.diagnosis.timeline import process_tree
from forkguard.diagnosis.timeline.model import Lane, Timeline, TimelineEvent
from forkguard.records.dumps import Author, Journal
from forkguard.records.reader import RecordFile, TimelineRecord
from forkguard.records.sites import ForkEvent, Frame
from forkguard.records.trips import Trip

_Stalls = Mapping[Author, TimelineEvent]
_FAILURE_TEXTS = {
    "fork-enomem": "a fork fails: out of memory",
    "child-segfault": "a child dies on a missing page",
}


def _at(time: float, kind: str, severity: str, text: str) -> TimelineEvent:
    return TimelineEvent(kind, severity, text, None, time, time)


def _from_record(record: TimelineRecord) -> TimelineEvent:
    time, subject = record.time, record.subject
    if record.kind == "death":
        text = f"{signal_name(record.signal)} kills a child"
        text += " that was forked" if record.place else ""
        event = _at(time, "death", process_tree.severity_of_death(record.signal), text)
    elif record.kind == "assumed":
        event = _at(time, "hazard", "none", f"the hazard is assumed (profile {subject})")
    elif record.kind == "armed":
        event = _at(time, "hazard", "none", f"{subject} arms a fork handler")
    else:
        event = _at(time, "fabric", "none", f"{subject} is loaded")
    return event._replace(place=record.place)


def _from_fork(fork: ForkEvent, kind: str) -> TimelineEvent:
    outcome = fork.verdict + ("" if fork.action == "logged" else f", {fork.action}")
    outcome += ", assumed" if "assumed" in fork.assessment.conditions else ""
    event = _at(fork.time, kind, severity_of(fork), f"{kind} ({outcome})")
    place = fork.where or fork.through
    return event._replace(place=place, total=fork.count, total_is_exact=fork.count_is_exact)


def _runtime_start(
    runtime: str, where: Frame | None, time: float | None
) -> Iterator[TimelineEvent]:
    if time is not None:
        what = "a Python thread" if runtime in ("threading", "lock", "import") else runtime
        yield _at(time, "runtime", "none", f"{what} starts")._replace(place=where, total=0)


def _from_trip(trip: Trip) -> Iterator[TimelineEvent]:
    for start in _runtime_start(trip.runtime, trip.armed_at, trip.armed_time):
        yield start._replace(is_cause=True)
    text = trip.fork.assessment.advice.headline
    event = _at(trip.fork.time, "death", trip_findings.severity_of(trip), text)
    yield event._replace(place=trip.tripped_at)


def _stall_events(
    journal: Journal, findings: Sequence[Finding]
) -> Iterator[tuple[Author, TimelineEvent]]:
    """Yield an event for each rank at each stall, with the author of the dump that shows it."""
    blamed = {rank for finding in findings if finding.stall for rank in finding.ranks}
    last_report = {(one.stall, one.author.process): one.author.time for one in journal.events}
    for number, stall in episodes.numbered(journal):
        for rank, dump in stall.dumps.items():
            if dump.waiting:
                call = shown(dump.waiting)
                doing, where, seconds = f"waiting in {call.name}", call.where, dump.waited
            else:
                doing = stacks.doing(dump.main) if dump.main else "in no call"
                where, seconds = dump.main.where if dump.main else None, dump.quiet
            severity = "error" if rank in blamed and stall.outcome != "cleared" else "warning"
            start = dump.author.time - seconds
            end = max(dump.author.time, last_report.get((number, dump.author.process), 0))
            yield (
                dump.author,
                TimelineEvent("stall", severity, f"stall: {doing}", where, start, end),
            )


def _events(file: RecordFile, stalls: _Stalls) -> Iterator[TimelineEvent]:
    for record in file.timeline_records:
        if record.kind != "assumed" or record.place:
            yield _from_record(record)
    for fork in file.events.values():
        yield _from_fork(fork, "fork")
        for lost in fork.assessment.lost_threads:
            yield from _runtime_start(lost.runtime, lost.where, lost.time)
    yield from (_from_fork(restart, "restart") for restart in file.restarts)
    for failure in file.fork_failures:
        text = _FAILURE_TEXTS.get(failure.problem or "", str(failure.problem))
        yield _at(failure.time, "death", "error", text)._replace(place=failure.where)
    if file.journal:
        dumps = *file.journal.dumps, *file.journal.idle.values()
        yield from (stalls[dump.author] for dump in dumps if dump.author in stalls)
        for ending in file.journal.exits.values():
            severity = "warning" if ending.status else "none"
            yield _at(ending.author.time, "exit", severity, f"exits with status {ending.status}")


def _merge_events(
    events: Iterable[TimelineEvent], *, across_ranks: bool
) -> tuple[TimelineEvent, ...]:
    """Merge equal events. Across ranks the result spans their times; in one rank, the first's."""
    groups = group_by(sorted(events, key=lambda event: event.start), lambda event: event.key)
    return tuple(
        same[0]._replace(
            end=max(event.end for event in same) if across_ranks else same[0].end,
            total=sum(event.total for event in same),
            total_is_exact=all(event.total_is_exact for event in same),
            is_cause=any(event.is_cause for event in same),
        )
        for same in groups.values()
    )


def _lane(
    rank: int | None, host: str, files: Sequence[RecordFile], stalls: _Stalls, trips: Sequence[Trip]
) -> Lane:
    headers = [file.header for file in files if file.header]
    origin = min(header.time for header in headers)
    # An observer may have written a trip, so it belongs to the lane of the process that forked.
    processes = {header.identity[:2] for header in headers}
    own_trips = (trip for trip in trips if (trip.fork.host, trip.parent_pid) in processes)
    sources = (*(_events(file, stalls) for file in files), *map(_from_trip, own_trips))
    events = (
        event._replace(start=max(0, event.start - origin), end=max(0, event.end - origin))
        for source in sources
        for event in source
    )
    return Lane(
        ranks=() if rank is None else (rank,),
        hosts=(host,),
        programs=tuple(os.path.basename(header.program) for header in headers),
        events=_merge_events(events, across_ranks=False),
    )


def _merge_lanes(lanes: Iterable[Lane]) -> tuple[Lane, ...]:
    groups = group_by(
        (lane for lane in lanes if lane.ranks or lane.events),
        lambda lane: (bool(lane.ranks), frozenset(event.key for event in lane.events)),
    )
    merged = [
        Lane(
            ranks=tuple(sorted({rank for lane in same for rank in lane.ranks})),
            hosts=tuple(sorted({host for lane in same for host in lane.hosts})),
            programs=tuple(sorted({program for lane in same for program in lane.programs})),
            events=_merge_events((e for lane in same for e in lane.events), across_ranks=True),
        )
        for same in groups.values()
    ]

    def sort_key(lane: Lane) -> tuple[object, ...]:
        seen = {event.severity for event in lane.events}
        by_severity = "error" not in seen, "warning" not in seen
        return (*by_severity, not lane.ranks, len(lane.ranks), lane.ranks)

    return tuple(sorted(merged, key=sort_key))


def _other_stacks(
    journal: Journal, findings: Sequence[Finding]
) -> Iterator[tuple[float, tuple[Stack, ...]]]:
    stalls = {finding.stall.began: finding.stall for finding in findings if finding.stall}
    for _, episode in episodes.numbered(journal) if stalls else ():
        if episode.began in stalls:
            listed = {rank for stack in stalls[episode.began].stacks for rank in stack.ranks}
            others = (dump for rank, dump in episode.dumps.items() if rank not in listed)
            yield episode.began, stacks.merged(others)


def _rank_of(file: RecordFile) -> int | None:
    """Without a launcher's variable, a process may learn its rank after its first record."""
    ranks = [file.header and file.header.rank, *(event.rank for event in file.events.values())]
    return next((rank for rank in ranks if rank is not None), None)


def build_timeline(files: Sequence[RecordFile], findings: Sequence[Finding]) -> Timeline:
    ranks = {file: _rank_of(file) for file in without_outer_tasks(files)}
    lanes: list[Lane] = []
    other_stacks: dict[float, tuple[Stack, ...]] = {}
    # Take the runs one at a time, because each numbers its stalls from 1.
    for members in group_by(files, lambda file: file.run).values():
        journal = journal_of(members)
        other_stacks.update(_other_stacks(journal, findings))
        stalls = dict(_stall_events(journal, findings))
        by_clock = group_by(members, lambda f: (ranks.get(f), f.header and f.header.identity[0]))
        trips = trip_findings.standing(members)
        lanes += [
            _lane(rank, host, own, stalls, trips) for (rank, host), own in by_clock.items() if host
        ]
    return Timeline(_merge_lanes(lanes), process_tree.build_tree(files, ranks), other_stacks)
