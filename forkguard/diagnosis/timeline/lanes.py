"""What each rank did and when. Hosts' clocks may differ, so a rank is timed from its own start."""

from __future__ import annotations

import os
from typing import Hashable, Iterable, Iterator, Sequence

from forkguard._util.text import signal_name
from forkguard.diagnosis import process_tree
from forkguard.diagnosis.coverage import without_outer_tasks
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import blame, episodes, stacks
from forkguard.diagnosis.stalls.model import Stack
from forkguard.diagnosis.stalls.recorded import journal_of
from forkguard.diagnosis.timeline_model import Lane, Moment, Timeline
from forkguard.records.dumps import Dump, Journal
from forkguard.records.reader import Milestone, RecordFile
from forkguard.records.sites import ForkEvent

_MISHAPS = {
    "fork-enomem": "a fork fails for want of memory",
    "child-segfault": "a child dies on a missing page",
}


def _at(time: float, kind: str, severity: str, text: str) -> Moment:
    return Moment(kind, severity, text, None, time, time)


def _of_milestone(milestone: Milestone) -> Moment:
    time, subject = milestone.time, milestone.subject
    if milestone.kind == "death":
        text = f"{signal_name(milestone.signal)} kills a child"
        text += " that was forked" if milestone.place else ""
        moment = _at(time, "death", process_tree.severity_of_death(milestone.signal), text)
    elif milestone.kind == "assumed":
        moment = _at(time, "hazard", "none", f"the hazard is assumed (profile {subject})")
    elif milestone.kind == "armed":
        moment = _at(time, "hazard", "none", f"{subject} arms a fork handler")
    else:
        moment = _at(time, "fabric", "none", f"{subject} is loaded")
    return moment._replace(place=milestone.place)


def _of_event(event: ForkEvent, kind: str, *, is_exact: bool = True) -> Moment:
    outcome = event.verdict + ("" if event.action == "logged" else f", {event.action}")
    outcome += ", assumed" if "assumed" in event.assessment.conditions else ""
    moment = _at(event.time, kind, process_tree.severity_of_fork(event), f"{kind} ({outcome})")
    place = event.where or event.through
    return moment._replace(place=place, total=event.count, total_is_exact=is_exact)


class _Stalls:
    """Tells which of a run's dumps belong to which stall."""

    def __init__(self, journal: Journal, findings: Sequence[Finding]) -> None:
        self._blamed = {rank for finding in findings if finding.stall for rank in finding.ranks}
        self._by_ask = {event.ask: event.stall for event in journal.events if event.ask}
        self._cleared = {event.stall for event in journal.events if event.kind == "cleared"}

    def moments(self, journal: Journal) -> Iterator[Moment]:
        first: dict[int, Dump] = {}
        ends: dict[int, float] = {}
        for dump in journal.dumps:
            number = dump.stall or self._by_ask.get(dump.ask or 0)
            if number:
                first.setdefault(number, dump)
                ends[number] = dump.author.time
        for event in journal.events:
            ends[event.stall] = max(event.author.time, ends.get(event.stall, 0))
        for number, dump in first.items():
            is_blamed = dump.author.rank in self._blamed and number not in self._cleared
            if dump.waiting:
                call = blame.shown(dump.waiting)
                doing, where, seconds = f"waiting in {call.name}", call.where, dump.waited
            else:
                doing = stacks.doing(dump.main) if dump.main else "in no call"
                where, seconds = dump.main.where if dump.main else None, dump.quiet
            severity, start = "error" if is_blamed else "warning", dump.author.time - seconds
            yield Moment("stall", severity, f"stall: {doing}", where, start, ends[number])


def _moments(file: RecordFile, stalls: _Stalls) -> Iterator[Moment]:
    for milestone in file.milestones:
        if milestone.kind != "assumed" or milestone.place:
            yield _of_milestone(milestone)
    for site, event in file.events.items():
        yield _of_event(event, "fork", is_exact=site not in file.inexact_sites)
    yield from (_of_event(event, "restart") for event in file.restarts)
    for mishap in file.mishaps:
        text = _MISHAPS.get(mishap.problem or "", str(mishap.problem))
        yield _at(mishap.time, "death", "error", text)._replace(place=mishap.where)
    if file.journal:
        yield from stalls.moments(file.journal)
        for ending in file.journal.exits.values():
            severity = "warning" if ending.status else "none"
            yield _at(ending.author.time, "exit", severity, f"exits with status {ending.status}")


def _gathered(moments: Iterable[Moment], *, across_ranks: bool) -> tuple[Moment, ...]:
    """Make one of equal moments. Within a rank, its time is that of the first."""
    alike: dict[Hashable, list[Moment]] = {}
    for moment in sorted(moments, key=lambda moment: moment.start):
        alike.setdefault(moment[:4], []).append(moment)
    return tuple(
        same[0]._replace(
            end=max(moment.end for moment in same) if across_ranks else same[0].end,
            total=sum(moment.total for moment in same),
            total_is_exact=all(moment.total_is_exact for moment in same),
        )
        for same in alike.values()
    )


def _lane(rank: int | None, host: str, files: Sequence[RecordFile], stalls: _Stalls) -> Lane:
    headers = [file.header for file in files if file.header]
    origin = min(header.time for header in headers)
    moments = (
        moment._replace(start=max(0, moment.start - origin), end=max(0, moment.end - origin))
        for file in files
        for moment in _moments(file, stalls)
    )
    return Lane(
        ranks=() if rank is None else (rank,),
        hosts=(host,),
        programs=tuple(os.path.basename(header.program) for header in headers),
        moments=_gathered(moments, across_ranks=False),
    )


def _merged(lanes: Iterable[Lane]) -> tuple[Lane, ...]:
    alike: dict[Hashable, list[Lane]] = {}
    for lane in lanes:
        if lane.ranks or lane.moments:
            likeness = bool(lane.ranks), frozenset(moment[:4] for moment in lane.moments)
            alike.setdefault(likeness, []).append(lane)
    merged = [
        Lane(
            ranks=tuple(sorted({rank for lane in same for rank in lane.ranks})),
            hosts=tuple(sorted({host for lane in same for host in lane.hosts})),
            programs=tuple(sorted({program for lane in same for program in lane.programs})),
            moments=_gathered((m for lane in same for m in lane.moments), across_ranks=True),
        )
        for same in alike.values()
    ]

    def interest(lane: Lane) -> tuple[object, ...]:
        seen = {moment.severity for moment in lane.moments}
        return "error" not in seen, "warning" not in seen, not lane.ranks, len(lane.ranks), lane[0]

    return tuple(sorted(merged, key=interest))


def _other_stacks(
    journal: Journal, findings: Sequence[Finding]
) -> Iterator[tuple[float, tuple[Stack, ...]]]:
    stalls = {finding.stall.began: finding.stall for finding in findings if finding.stall}
    for episode in episodes.from_records(journal) if stalls else ():
        if episode.began in stalls:
            shown = {rank for stack in stalls[episode.began].stacks for rank in stack.ranks}
            others = (dump for rank, dump in episode.dumps.items() if rank not in shown)
            yield episode.began, stacks.merged(others)


def _rank_of(file: RecordFile) -> int | None:
    """Without a launcher's variable, a process may learn its rank after its first record."""
    ranks = [file.header and file.header.rank, *(event.rank for event in file.events.values())]
    return next((rank for rank in ranks if rank is not None), None)


def of(files: Sequence[RecordFile], findings: Sequence[Finding]) -> Timeline:
    ranks = {file: _rank_of(file) for file in without_outer_tasks(files)}
    by_run: dict[str | None, list[RecordFile]] = {}
    for file in files:
        by_run.setdefault(file.run, []).append(file)

    lanes: list[Lane] = []
    other_stacks: dict[float, tuple[Stack, ...]] = {}
    for members in by_run.values():  # Each run numbers its stalls from 1.
        journal = journal_of(members)
        other_stacks.update(_other_stacks(journal, findings))
        by_clock: dict[tuple[int | None, str], list[RecordFile]] = {}
        for file in members:
            if file.header:
                by_clock.setdefault((ranks.get(file), file.header.identity[0]), []).append(file)
        stalls = _Stalls(journal, findings)
        lanes += [_lane(rank, host, own, stalls) for (rank, host), own in by_clock.items()]
    return Timeline(_merged(lanes), process_tree.of(files, ranks), other_stacks)
