"""The explanation of a log as JSON; schemas/explain.schema.json describes it."""

from __future__ import annotations

from typing import Any

from forkguard.diagnosis.logs.cause import Ending
from forkguard.diagnosis.logs.explanation import Explanation, LogFinding
from forkguard.render.explanation_text import cited
from forkguard.render.layout import dumps
from forkguard.render.report_json import SCHEMA, finding_fields


def _finding(found: LogFinding, explanation: Explanation) -> dict[str, Any]:
    fields = finding_fields(found.finding)
    quoted = [cited(quote, len(explanation.logs) > 1) for quote in found.quotes]
    return {
        **fields,
        **({"cleared": found.has_cleared} if found.finding.problem == "stall" else {}),
        "evidence": [*quoted, *fields["evidence"]],
        "role": found.role,
        "count_is_exact": explanation.counts_are_exact,
        "reported_by": found.reporters,
        "quotes": [quote._asdict() for quote in found.quotes],
        "next": found.next_step or None,
    }


def _ending(ending: Ending) -> dict[str, Any]:
    return {
        **ending._asdict(),
        "where": ending.where._asdict() if ending.where else None,
        "quote": ending.quote._asdict() if ending.quote else None,
    }


def render(explanation: Explanation) -> str:
    document = {
        "schema": SCHEMA,
        "logs": explanation.logs,
        "unread": [{"file": file, "cause": cause} for file, cause in explanation.unread],
        "ended_by": _ending(explanation.ending) if explanation.ending else None,
        "findings": [_finding(found, explanation) for found in explanation.findings],
        "notes": explanation.notes,
    }
    return dumps(document)
