"""Merges the record files of a run into one report."""

from __future__ import annotations

import os
from collections import Counter
from typing import Callable, Hashable, Iterable, Sequence

from forkguard.catalogue import PROBLEMS, advise
from forkguard.diagnosis import native_lines
from forkguard.diagnosis.model import Coverage, Finding, Fork, Report
from forkguard.diagnosis.records import Header, RecordFile
from forkguard.phrases import counted, ranks_phrase, some_of
from forkguard.sites import ForkEvent, Frame

_LAUNCHERS = {"mpirun", "mpiexec", "mpiexec.hydra", "orterun", "prterun", "prte", "srun"}


def _headers(files: Iterable[RecordFile]) -> list[Header]:
    return [file.header for file in files if file.header]


def _ranks(files: Sequence[RecordFile]) -> set[int]:
    ranks = {header.rank for header in _headers(files)}
    ranks |= {event.rank for file in files for event in file.events.values()}
    return {rank for rank in ranks if rank is not None}


def _latest_run(files: Sequence[RecordFile]) -> set[str | None]:
    """Return the ids that make up the newest job.

    Under a launcher that we do not know, each host arrives at an id of its own. Those are parts
    of one job for as long as no rank occurs twice.
    """
    by_run: dict[str | None, list[RecordFile]] = {}
    for file in sorted(files, key=lambda file: file.header.time if file.header else 0):
        if file.header:
            by_run.setdefault(file.header.run, []).append(file)

    chosen: set[str | None] = set()
    taken: set[int] = set()
    sizes: set[int | None] = set()
    for run, members in reversed(by_run.items()):
        ranks = _ranks(members)
        sizes |= {header.world_size for header in _headers(members) if header.rank is not None}
        if chosen and (not ranks or not taken or ranks & taken or len(sizes) > 1):
            break
        chosen.add(run)
        taken |= ranks
    return chosen


class _Tally:
    def __init__(self, where: Frame | None, first: ForkEvent) -> None:
        self.where, self.first = where, first
        self.ranks: set[int] = set()
        self.hosts: set[str] = set()
        self.total, self.is_exact = 0, True

    def add(self, event: ForkEvent, is_exact: bool) -> None:
        self.ranks.update(() if event.rank is None else (event.rank,))
        self.hosts.add(event.host)
        self.total += event.count
        self.is_exact &= is_exact

    def result(self) -> Fork:
        ranks, hosts = tuple(sorted(self.ranks)), tuple(sorted(self.hosts))
        return Fork(self.where, ranks, hosts, self.total, self.is_exact, self.first)


def _group(
    events: Iterable[tuple[ForkEvent, bool]], outcome: Callable[[ForkEvent], Hashable]
) -> list[Fork]:
    tallies: dict[Hashable, _Tally] = {}
    for event, is_exact in events:
        where = event.where or (None if event.python_stack else native_lines.locate(event))
        key = (where or event.through, outcome(event))
        if key not in tallies:
            tallies[key] = _Tally(where, event)
        tallies[key].add(event, is_exact)
    return [tally.result() for tally in tallies.values()]


def _finding(fork: Fork, *, has_happened: bool = False) -> Finding:
    first, assessment = fork.first, fork.first.assessment
    problem = assessment.problem or ""
    is_certain = has_happened or (first.verdict in ("will-abort", "unsafe") and not first.is_cured)
    has_title = is_certain and problem in PROBLEMS
    return Finding(
        problem=problem,
        severity="error" if is_certain or first.action in ("refused", "aborted") else "warning",
        title=PROBLEMS[problem].title if has_title else assessment.advice.headline,
        advice=assessment.advice,
        ranks=fork.ranks,
        total=fork.total,
        where=fork.where,
        fork=fork,
    )


def _restart_findings(files: Sequence[RecordFile], world_size: int | None) -> list[Finding]:
    events = sorted((event for file in files for event in file.restarts), key=lambda e: e.time)
    # Ranks that restart together may do so from different lines, and some with allow().
    times = Counter(event.rank for event in events if event.action in ("logged", "allowed"))
    are_in_step = len(times) == world_size and len(set(times.values())) == 1

    def judge(fork: Fork) -> Finding:
        assessment = fork.first.assessment
        finding = _finding(fork)._replace(title=assessment.advice.headline)
        if not (
            are_in_step
            and fork.first.action == "logged"
            and "readmits-all" in assessment.conditions
        ):
            return finding
        advice = advise(finding.problem, (*assessment.conditions, "every-rank"), assessment.values)
        return finding._replace(severity="warning", title=advice.headline, advice=advice)

    troubling = ((event, True) for event in events if event.action != "allowed")
    return [judge(fork) for fork in _group(troubling, lambda event: (event.verdict, event.action))]


def _findings(
    events: Sequence[tuple[ForkEvent, bool]], files: Sequence[RecordFile], world_size: int | None
) -> tuple[Finding, ...]:
    mishaps = [mishap for file in files for mishap in file.mishaps]
    in_order = ((mishap, True) for mishap in sorted(mishaps, key=lambda mishap: mishap.time))
    happened = [_finding(fork, has_happened=True) for fork in _group(in_order, lambda m: m.problem)]
    troubling = [pair for pair in events if pair[0].problem and pair[0].action != "allowed"]
    forks = _group(troubling, lambda e: (e.problem, e.verdict, e.is_cured and e.action))
    # That a child may crash is no news once one has.
    known = {(finding.problem, finding.where) for finding in happened}
    foreseen = [_finding(fork) for fork in forks if (fork.first.problem, fork.where) not in known]
    findings = happened + foreseen + _restart_findings(files, world_size)
    return tuple(sorted(findings, key=lambda finding: finding.severity != "error"))


def _coverage(files: Sequence[RecordFile]) -> Coverage:
    # A wrapper that became an unguarded program tells nothing of what its rank did.
    replaced = {file.replaced_pid for file in files}
    guarded = [
        file
        for file in files
        if not file.unguarded
        and (file.header.identity[:2] not in replaced if file.header else file.events)
    ]
    sizes = [header.world_size or 0 for header in _headers(files)]
    sizes += [file.world_size for file in files]
    return Coverage(
        processes=len({file.header.identity if file.header else file.name for file in guarded}),
        ranks_seen=tuple(sorted(_ranks(guarded))),
        world_size=max(sizes, default=0) or None,
        unguarded=tuple(sorted({file.unguarded for file in files if file.unguarded})),
        damaged_lines=sum(len(file.damaged_lines) for file in files),
        lost_dangers=sum(file.has_lost_danger for file in files),
        unlisted_forks=sum(file.unlisted_forks for file in files),
    )


def _unseen_ranks(coverage: Coverage) -> str | None:
    size, seen = coverage.world_size or 0, set(coverage.ranks_seen)
    missing = size - sum(rank < size for rank in seen)
    if not missing:
        return None
    if size > 1 << 22:  # A wrong variable, most likely.
        return counted(missing, "rank")
    return ranks_phrase([rank for rank in range(size) if rank not in seen])


def _notes(files: Sequence[RecordFile], coverage: Coverage) -> list[str]:
    notes = [
        f"{program} {reason}, so its own forks were not seen."
        for program, reason, is_helper in coverage.unguarded
        if not is_helper
    ]
    if coverage.lost_dangers:
        notes.append(
            f"{counted(coverage.lost_dangers, 'process')} could not record a dangerous fork: "
            "the job's standard error has the diagnosis."
        )
    unseen = _unseen_ranks(coverage)
    if unseen:
        notes.append(f"Nothing is known of {unseen}: unguarded, or recording elsewhere.")
    programs = {os.path.basename(header.program) for header in _headers(files)}
    if programs & _LAUNCHERS and not coverage.ranks_seen:
        notes.append("A launcher ran, but no rank was seen: nothing is known of its ranks.")
    damaged = [f"{file.name} line {number}" for file in files for number in file.damaged_lines]
    if damaged:
        notes.append(
            f"Skipped {counted(len(damaged), 'damaged line')}, cut short by a kill or a full disk: "
            f"{some_of(damaged)}."
        )
    unread = [f"{file.name} ({file.obstacle})" for file in files if file.obstacle]
    if unread:
        notes.append(f"Could not read {counted(len(unread), 'record file')}: {some_of(unread)}.")
    return notes


def merge(
    directory: str, files: Sequence[RecordFile], *, run: str | None = None, every_run: bool = False
) -> Report:
    """Report on one run, by default the newest in the directory."""
    all_runs = {header.run for header in _headers(files)}
    runs = all_runs if every_run else {run} if run else _latest_run(files)
    files = [file for file in files if not file.header or file.header.run in runs]
    earliest = min(_headers(files), key=lambda header: header.time, default=None)

    events = [
        (event, site not in file.inexact_sites)
        for file in files
        for site, event in file.events.items()
    ]
    events.sort(key=lambda pair: pair[0].time)

    coverage = _coverage(files)
    notes = _notes(files, coverage)
    if all_runs - runs and not run:
        left_out = counted(len(all_runs - runs), "earlier run")
        notes.append(f"Left out {left_out} in this directory; --all merges them in.")
    return Report(
        directory=directory,
        run=earliest.run if earliest else run,
        started=earliest.time if earliest else None,
        findings=_findings(events, files, coverage.world_size),
        forks=tuple(_group(events, lambda event: (event.verdict, event.action))),
        settings=tuple(sorted({setting for file in files for setting in file.settings})),
        coverage=coverage,
        notes=tuple(notes),
    )
