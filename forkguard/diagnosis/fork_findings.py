"""Merges the fork and restart events of all processes, and decides which ones are findings."""

from __future__ import annotations

from collections import Counter
from typing import Callable, Hashable, Iterable, Sequence

from forkguard.catalogue import PROBLEMS, advise
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.model import ERROR_VERDICTS, Finding, Fork
from forkguard.records import native_lines
from forkguard.records.reader import RecordFile
from forkguard.records.sites import ForkEvent, Frame


def severity_of(event: ForkEvent) -> str:
    """Return error, warning or none."""
    if not event.problem or event.action == "allowed" or event.is_cured:
        return "none"
    was_stopped = event.action in ("refused", "aborted")
    return "error" if was_stopped or event.verdict in ERROR_VERDICTS else "warning"


def _location(event: ForkEvent) -> Frame | None:
    if event.where or event.python_stack:
        return event.where
    return native_lines.locate(event.native_stack, event.time)


def merge_events(
    events: Iterable[ForkEvent], outcome: Callable[[ForkEvent], Hashable]
) -> list[Fork]:
    """Return one Fork for each location and outcome, the earliest first."""
    in_order = sorted(events, key=lambda event: event.time)
    groups = group_by(in_order, lambda event: (_location(event) or event.through, outcome(event)))
    return [
        Fork(
            where=place if isinstance(place, Frame) else None,
            ranks=tuple(sorted({event.rank for event in same if event.rank is not None})),
            hosts=tuple(sorted({event.host for event in same})),
            total=sum(event.count for event in same),
            total_is_exact=all(event.count_is_exact for event in same),
            first=same[0],
            workers=tuple(sorted({e.worker for e in same if e.worker and e.rank is None})),
        )
        for (place, _), same in groups.items()
    ]


def _finding(fork: Fork, *, has_happened: bool = False) -> Finding:
    first, assessment = fork.first, fork.first.assessment
    problem = assessment.problem or ""
    # A problem's title states the harm as a fact. The headline also covers doubts and cures.
    is_certain = has_happened or (first.verdict in ERROR_VERDICTS and not first.is_cured)
    has_title = is_certain and problem in PROBLEMS and "assumed" not in assessment.conditions
    return Finding(
        problem=problem,
        severity="error" if has_happened or severity_of(first) == "error" else "warning",
        title=PROBLEMS[problem].title if has_title else assessment.advice.headline,
        advice=assessment.advice,
        ranks=fork.ranks,
        total=fork.total,
        where=fork.where,
        fork=fork,
    )


def _restart_findings(files: Sequence[RecordFile], world_size: int | None) -> list[Finding]:
    events = [event for file in files for event in file.restarts]
    # Count over all lines, and include allow(): ranks may restart together from different code.
    counts = Counter(event.rank for event in events if event.action in ("logged", "allowed"))
    have_all_restarted = len(counts) == world_size and len(set(counts.values())) == 1

    def finding_of(fork: Fork) -> Finding:
        assessment = fork.first.assessment
        finding = _finding(fork)._replace(title=assessment.advice.headline)
        is_supported = have_all_restarted and "readmits-all" in assessment.conditions
        if not (is_supported and fork.first.action == "logged"):
            return finding
        advice = advise(finding.problem, (*assessment.conditions, "every-rank"), assessment.values)
        return finding._replace(severity="warning", title=advice.headline, advice=advice)

    reported = (event for event in events if event.action != "allowed")
    return [finding_of(fork) for fork in merge_events(reported, lambda e: (e.verdict, e.action))]


def _is_finding(event: ForkEvent) -> bool:
    """Under --assume, a cured fork is not a finding: the cure works on the cluster too."""
    is_cured_in_ci = event.is_cured and "assumed" in event.assessment.conditions
    return bool(event.problem) and event.action != "allowed" and not is_cured_in_ci


def all_forks(files: Sequence[RecordFile]) -> list[Fork]:
    events = (event for file in files for event in file.events.values())
    return merge_events(events, lambda event: (event.verdict, event.action))


def findings(files: Sequence[RecordFile], world_size: int | None) -> list[Finding]:
    failures = merge_events(
        (event for file in files for event in file.fork_failures), lambda e: e.problem
    )
    happened = [_finding(fork, has_happened=True) for fork in failures]
    events = (event for file in files for event in file.events.values() if _is_finding(event))
    forks = merge_events(events, lambda e: (e.problem, e.verdict, e.is_cured and e.action))
    # Do not also warn that a child may crash at a line where one did crash.
    known = {(finding.problem, finding.where) for finding in happened}
    predicted = [_finding(fork) for fork in forks if (fork.first.problem, fork.where) not in known]
    return happened + predicted + _restart_findings(files, world_size)
