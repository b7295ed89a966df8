"""Merges the record files of a run into one report."""

from __future__ import annotations

from typing import Collection, Sequence

from forkguard._util.text import counted, ranks_phrase
from forkguard.diagnosis import coverage, fork_findings, trip_findings, unseen
from forkguard.diagnosis.coverage import headers_of, ranks_of
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.model import Finding, Report
from forkguard.records.reader import RecordFile
from forkguard.records.runs import layout, names


def _latest_run(files: Sequence[RecordFile]) -> set[str | None]:
    """Return the run ids of the newest job.

    Under an unknown launcher, each host makes up a run id of its own. So go back through the
    runs, and take them for one job until a rank occurs twice or the world size differs.
    """
    started = sorted(((f.header, f) for f in files if f.header), key=lambda pair: pair[0].time)
    by_run = group_by((file for _, file in started), lambda file: file.run)
    chosen: set[str | None] = set()
    seen_ranks: set[int] = set()
    sizes: set[int | None] = set()
    for run, members in reversed(by_run.items()):
        inner = coverage.without_outer_tasks(members)
        ranks = ranks_of(inner)
        sizes |= {header.world_size for header in headers_of(inner) if header.rank is not None}
        if chosen and (not ranks or not seen_ranks or ranks & seen_ranks or len(sizes) > 1):
            break
        chosen.add(run)
        seen_ranks |= ranks
    return chosen


def of_latest_run(files: Sequence[RecordFile]) -> list[RecordFile]:
    runs = _latest_run(files)
    return [file for file in files if file.run in runs]


def of_runs(files: Sequence[RecordFile], runs: Collection[str | None]) -> list[RecordFile]:
    """Select these runs' files. If a file's header is lost, use its name, or else its mtime."""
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


def _findings(files: Sequence[RecordFile], world_size: int | None) -> tuple[Finding, ...]:
    findings = trip_findings.findings(trip_findings.standing(files))
    findings += fork_findings.findings(files, world_size)
    if any(file.journal and file.journal.has_evidence() for file in files):
        from forkguard.diagnosis.stalls import recorded  # Slow to import, and seldom needed.

        findings += recorded.findings(files)
    return tuple(sorted(findings, key=lambda finding: finding.severity != "error"))


def _with_ending(report: Report, files: Sequence[RecordFile]) -> Report:
    from forkguard.diagnosis import fates

    ended, report = fates.fates_of(files), report._replace(children=fates.children_of(files))
    if not ended.has_failure:
        ranks = [fate.rank or 0 for fate in ended.ranks if fate.is_unrecorded is None]
        note = f"No record shows the end of {ranks_phrase(ranks)}: still running, or killed."
        return report._replace(notes=(*report.notes, note)) if ranks else report
    from forkguard.diagnosis.endings import from_records  # Slow to import, and seldom needed.

    return report._replace(ending=from_records.ending_of_run(ended, report.findings))


def merge(
    directory: str,
    files: Sequence[RecordFile],
    *,
    run: str | None = None,
    every_run: bool = False,
    with_timeline: bool = False,
    may_have_failed: bool = True,
) -> Report:
    """Report on one run, by default the newest in the directory."""
    all_runs = {header.run for header in headers_of(files)}
    runs = all_runs if every_run else {run} if run else _latest_run(files)
    files = files if every_run else of_runs(files, runs)
    headers = sorted(headers_of(files), key=lambda header: header.time)
    earliest = next(iter(headers), None)

    covered = coverage.coverage_of(files)
    notes = coverage.coverage_notes(files, covered)
    if all_runs - runs and not run:
        left_out = counted(len(all_runs - runs), "earlier run")
        notes.append(f"Left out {left_out} in this directory; --all includes them.")
    report = Report(
        directory=directory,
        run=earliest.run if earliest else run,
        started=earliest.time if earliest else None,
        findings=_findings(files, covered.world_size),
        forks=tuple(fork_findings.all_forks(files)),
        settings=tuple(sorted({setting for file in files for setting in file.settings})),
        coverage=covered,
        notes=tuple(notes),
        assumed=next((file.assumed for file in files if file.assumed), None),
        hazard_processes=sum(file.has_reached_hazard for file in files),
        unseen_job=unseen.unseen_job(files, covered),
        jobs=tuple(sorted({header.job for header in headers if header.job})),
        uid=next((header.uid for header in headers if header.uid is not None), None),
    )
    if may_have_failed:
        report = _with_ending(report, of_latest_run(files) if every_run else files)
    if not with_timeline:
        return report
    from forkguard.diagnosis.timeline import lanes  # Slow to import, and only HTML needs it.

    return report._replace(timeline=lanes.build_timeline(files, report.findings))
