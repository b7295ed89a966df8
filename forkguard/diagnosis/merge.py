"""Merges the record files of a run into one report."""

from __future__ import annotations

from collections import Counter
from typing import Callable, Collection, Hashable, Iterable, Sequence

from forkguard._util.text import counted
from forkguard.catalogue import PROBLEMS, advise
from forkguard.diagnosis import unseen
from forkguard.diagnosis.coverage import (
    coverage_notes,
    coverage_of,
    headers_of,
    ranks_of,
    without_outer_tasks,
)
from forkguard.diagnosis.model import Finding, Fork, Report
from forkguard.records import native_lines
from forkguard.records.reader import RecordFile
from forkguard.records.runs import layout, names
from forkguard.records.sites import ForkEvent, Frame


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
        inner = without_outer_tasks(members)
        ranks = ranks_of(inner)
        sizes |= {header.world_size for header in headers_of(inner) if header.rank is not None}
        if chosen and (not ranks or not taken or ranks & taken or len(sizes) > 1):
            break
        chosen.add(run)
        taken |= ranks
    return chosen


def of_latest_run(files: Sequence[RecordFile]) -> list[RecordFile]:
    runs = _latest_run(files)
    return [file for file in files if file.run in runs]


def of_runs(files: Sequence[RecordFile], runs: Collection[str | None]) -> list[RecordFile]:
    """A file that has lost its first line goes by its name, or else by its time."""
    labels = {names.in_name(run) for run in runs if run}
    are_named = any(names.run_in(file.name) in labels for file in files)
    times = (header.time for header in headers_of(files) if header.run in runs and are_named)
    since = min(times, default=0.0)

    def belongs(file: RecordFile) -> bool:
        if file.header or file.run:
            return file.run in runs
        label = names.run_in(file.name)
        return label in labels if label else layout.modified(file.path) >= since

    return list(filter(belongs, files))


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
        where = event.where or (
            None if event.python_stack else native_lines.locate(event.native_stack, event.time)
        )
        key = (where or event.through, outcome(event))
        if key not in tallies:
            tallies[key] = _Tally(where, event)
        tallies[key].add(event, is_exact)
    return [tally.result() for tally in tallies.values()]


def _finding(fork: Fork, *, has_happened: bool = False) -> Finding:
    first, assessment = fork.first, fork.first.assessment
    problem = assessment.problem or ""
    is_certain = has_happened or (first.verdict in ("will-abort", "unsafe") and not first.is_cured)
    has_title = is_certain and problem in PROBLEMS and "assumed" not in assessment.conditions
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


def _is_troubling(event: ForkEvent) -> bool:
    """A fork that is cured on the runner is cured on the cluster, so it must pass the gate."""
    is_rehearsed = event.is_cured and "assumed" in event.assessment.conditions
    return bool(event.problem) and event.action != "allowed" and not is_rehearsed


def _findings(
    events: Sequence[tuple[ForkEvent, bool]], files: Sequence[RecordFile], world_size: int | None
) -> tuple[Finding, ...]:
    mishaps = [mishap for file in files for mishap in file.mishaps]
    in_order = ((mishap, True) for mishap in sorted(mishaps, key=lambda mishap: mishap.time))
    happened = [_finding(fork, has_happened=True) for fork in _group(in_order, lambda m: m.problem)]
    troubling = [pair for pair in events if _is_troubling(pair[0])]
    forks = _group(troubling, lambda e: (e.problem, e.verdict, e.is_cured and e.action))
    # That a child may crash is no news once one has.
    known = {(finding.problem, finding.where) for finding in happened}
    foreseen = [_finding(fork) for fork in forks if (fork.first.problem, fork.where) not in known]
    findings = happened + foreseen + _restart_findings(files, world_size)
    if any(file.journal for file in files):
        from forkguard.diagnosis.stalls import recorded  # Most runs can spare the time.

        findings += recorded.findings(files)
    return tuple(sorted(findings, key=lambda finding: finding.severity != "error"))


def merge(
    directory: str,
    files: Sequence[RecordFile],
    *,
    run: str | None = None,
    every_run: bool = False,
    with_timeline: bool = False,
) -> Report:
    """Report on one run, by default the newest in the directory."""
    all_runs = {header.run for header in headers_of(files)}
    runs = all_runs if every_run else {run} if run else _latest_run(files)
    files = files if every_run else of_runs(files, runs)
    earliest = min(headers_of(files), key=lambda header: header.time, default=None)

    events = [
        (event, site not in file.inexact_sites)
        for file in files
        for site, event in file.events.items()
    ]
    events.sort(key=lambda pair: pair[0].time)

    coverage = coverage_of(files)
    notes = coverage_notes(files, coverage)
    if all_runs - runs and not run:
        left_out = counted(len(all_runs - runs), "earlier run")
        notes.append(f"Left out {left_out} in this directory; --all merges them in.")
    report = Report(
        directory=directory,
        run=earliest.run if earliest else run,
        started=earliest.time if earliest else None,
        findings=_findings(events, files, coverage.world_size),
        forks=tuple(_group(events, lambda event: (event.verdict, event.action))),
        settings=tuple(sorted({setting for file in files for setting in file.settings})),
        coverage=coverage,
        notes=tuple(notes),
        assumed=next((file.assumed for file in files if file.assumed), None),
        hazard_processes=sum(file.has_reached_hazard for file in files),
        unseen_job=unseen.unseen_job(files, coverage),
    )
    if not with_timeline:
        return report
    from forkguard.diagnosis import timeline  # Most runs can spare the time.

    return report._replace(timeline=timeline.of(files, report.findings))
