"""Decides which of the children that used an armed runtime are findings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterable, Sequence

from forkguard.catalogue.threads import CUDA
from forkguard.diagnosis.fork_findings import merge_events
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.model import Finding
from forkguard.records.reader import RecordFile

if TYPE_CHECKING:
    from forkguard.records.trips import Trip


def _failed_processes(files: Sequence[RecordFile]) -> set[tuple[str, int]]:
    return {
        (end.host or (file.header.identity[0] if file.header else ""), end.pid)
        for file in files
        for end in (file.ends.own, *file.ends.children)
        if end and end.has_failed and not end.stopped
    }


def standing(files: Sequence[RecordFile]) -> list[Trip]:
    """Leave out a child that moved again, and an error of CUDA's that the job has survived."""
    withdrawals = {child: time for file in files for child, time in file.withdrawals.items()}
    failed = _failed_processes(files) if any(file.trips for file in files) else set()

    def stands(trip: Trip) -> bool:
        fork = trip.fork
        if fork.problem == CUDA:
            return not failed.isdisjoint([(fork.host, fork.pid), (fork.host, trip.parent_pid)])
        return fork.is_cured or withdrawals.get(trip.child, 0) < fork.time

    return [trip for file in files for trip in file.trips if stands(trip)]


def severity_of(trip: Trip) -> str:
    is_certain = "undecided" not in trip.fork.assessment.conditions
    return "error" if is_certain and not trip.fork.is_cured else "warning"


def findings(trips: Iterable[Trip]) -> list[Finding]:
    """Return one finding for each line that forked, runtime and outcome."""
    found = []
    for same in group_by(trips, lambda t: (t.fork.problem, t.runtime, t.fork.action)).values():
        for fork in merge_events((trip.fork for trip in same), lambda _: None):
            trip, advice = (
                next(t for t in same if t.fork is fork.first),
                fork.first.assessment.advice,
            )
            heading = fork.first.problem or "", severity_of(trip), advice.headline
            found.append(
                Finding(*heading, advice, fork.ranks, fork.total, fork.where, fork, trip=trip)
            )
    return found
