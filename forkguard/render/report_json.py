"""The report as JSON; schemas/report.schema.json describes it."""

from __future__ import annotations

from typing import Any

from forkguard._util.out_pattern import user_name
from forkguard.diagnosis.model import Finding, Fork, Report
from forkguard.records.trips import Trip
from forkguard.render import ending, stall_json
from forkguard.render.layout import SCHEMA, dumps


def _fork(fork: Fork) -> dict[str, Any]:
    return {
        "where": fork.where,
        "verdict": fork.first.verdict,
        "action": fork.first.action,
        "ranks": fork.ranks,
        "count": fork.total,
        "count_is_exact": fork.total_is_exact,
        "hosts": fork.hosts,
        "workers": fork.workers,
        "source": fork.first.source,
        "through": fork.first.through,
        "lost_threads": fork.first.assessment.lost_threads,
    }


def _trip(trip: Trip) -> dict[str, Any]:
    return {
        "runtime": trip.runtime,
        "armed_at": trip.armed_at,
        "tripped_at": trip.tripped_at,
        "child_python_stack": trip.python_stack,
        "child_native_stack": trip.native_stack,
    }


def finding_fields(finding: Finding) -> dict[str, Any]:
    """Return the fields that findings have in the JSON of report, explain and doctor."""
    return {
        "problem": finding.problem,
        "severity": finding.severity,
        "title": finding.title,
        "where": finding.where,
        "ranks": finding.ranks,
        "count": finding.total,
        "evidence": finding.advice.why,
        "fixes": finding.advice.all_fixes,
        "no_help": finding.advice.no_help,
        "assumed": finding.assumed,
        "accepted": finding.accepted,
        **({"source": finding.line} if finding.stall or finding.comparison else {}),
        **({"divergence": stall_json.divergence(finding.comparison)} if finding.comparison else {}),
        **(stall_json.stall_fields(finding.stall) if finding.stall else {}),
    }


def _finding(finding: Finding) -> dict[str, Any]:
    if not finding.fork:
        return finding_fields(finding)
    first = finding.fork.first
    return {
        **finding_fields(finding),
        **_fork(finding.fork),
        "python_stack": first.python_stack,
        "native_stack": first.native_stack,
        "fabric": first.assessment.fabric,
        **(_trip(finding.trip) if finding.trip else {}),
    }


def _run(report: Report) -> dict[str, Any]:
    return {
        "id": report.run,
        "directory": report.directory,
        "started": report.started,
        "jobs": report.jobs,
        "user": None if report.uid is None else user_name(report.uid),
    }


def one_finding(report: Report, finding: Finding) -> str:
    """For --on-finding. It is one line, so that a command can append it to a log."""
    return dumps({"schema": SCHEMA, "run": _run(report), **_finding(finding)}, indent=None)


def render(report: Report) -> str:
    document = {
        "schema": SCHEMA,
        "run": _run(report),
        "ended_by": report.ending and ending.fields(report.ending),
        "findings": [_finding(finding) for finding in report.findings],
        "forks": [{**_fork(f), "evidence": f.first.assessment.evidence} for f in report.forks],
        "children": report.children,
        "settings": report.settings,
        "coverage": report.coverage,
        "assumed": report.assumed
        and {"profile": report.assumed, "processes_at_hazard": report.hazard_processes},
        "blind": report.blindness,
        "stale": report.stale,
        "notes": report.notes,
    }
    return dumps(document)
