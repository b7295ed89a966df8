"""The list of `forkguard runs`, as text and as JSON; schemas/runs.schema.json describes that."""

from __future__ import annotations

from collections import Counter
from typing import Any, Iterator, Sequence

from forkguard._util.out_pattern import user_name
from forkguard._util.text import counted, printable
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.run_summary import Summary
from forkguard.render.layout import SCHEMA, dumps, frame_text, join, timestamp

_WIDEST_COLUMN = 40  # A longer cell moves only the rest of its own line.


def user_of(run: Summary) -> str | None:
    return None if run.uid is None else user_name(run.uid)


def _sums(runs: Sequence[Summary]) -> list[dict[str, Any]]:
    """Return an entry for each problem and line, the one in most runs first."""
    pairs = ((run, finding) for run in runs for finding in run.findings if not finding.accepted)
    sums = [
        {
            "problem": problem,
            "where": where,
            "severity": min(finding.severity for _, finding in same),
            "runs": len({run for run, _ in same}),
            "users": sorted({user_of(run) or "?" for run, _ in same}),
            "count": sum(finding.count for _, finding in same),
            "last": max(run.started for run, _ in same),
        }
        for (problem, where), same in group_by(pairs, lambda p: (p[1].problem, p[1].where)).items()
    ]
    return sorted(sums, key=lambda entry: (-entry["runs"], -entry["last"]))


def _first_and_more(items: Sequence[str]) -> str:
    return f"{items[0]} +{len(items) - 1}" if len(items) > 1 else "".join(items)


def _table(heading: str, rows: Sequence[Sequence[str | None]]) -> Iterator[str]:
    cells = [heading.split(), *([printable(cell or "-") for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _findings(run: Summary) -> str:
    counts = Counter(one.problem + " (accepted)" * bool(one.accepted) for one in run.findings)
    listed = [name if count == 1 else f"{name} x{count}" for name, count in counts.items()]
    return ", ".join([*listed, *["(not all was seen)"] * bool(run.blind)])


def _lines(runs: Sequence[Summary], only_sums: bool) -> Iterator[str]:
    rows = [
        (
            timestamp(r.started),
            user_of(r),
            _first_and_more(r.jobs),
            r.id,
            r.program,
            r.ended,
            _findings(r),
        )
        for r in runs
    ]
    if rows and not only_sums:
        yield from (*_table("STARTED USER JOB RUN PROGRAM ENDED FINDINGS", rows), "")
    sums = [
        (
            f"{one['runs']:,}",
            _first_and_more(one["users"]),
            one["severity"],
            one["problem"],
            one["where"] and frame_text(one["where"]),
        )
        for one in _sums(runs)
    ]
    if sums:
        yield from (*_table("RUNS USERS SEVERITY PROBLEM LINE", sums), "")
    with_findings = sum(any(not one.accepted for one in run.findings) for run in runs)
    yield f"{counted(len(runs), 'run')}, {with_findings:,} with findings."


def text(runs: Sequence[Summary], *, only_sums: bool) -> str:
    return join(_lines(runs, only_sums))


def _fields(run: Summary) -> dict[str, Any]:
    fields = {name: value for name, value in vars(run).items() if name != "uid"}
    return {**fields, "user": user_of(run), "findings": [vars(one) for one in run.findings]}


def json(runs: Sequence[Summary], *, only_sums: bool) -> str:
    listed = {} if only_sums else {"runs": [_fields(run) for run in runs]}
    return dumps({"schema": SCHEMA, **listed, "problems": _sums(runs)})
