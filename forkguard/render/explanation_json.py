"""The explanation of a log as JSON; schemas/explain.schema.json describes it."""

from __future__ import annotations

from typing import Any

from forkguard.diagnosis.logs.explanation import Explanation, LogFinding
from forkguard.render import ending
from forkguard.render.explanation_text import cited
from forkguard.render.layout import SCHEMA, dumps
from forkguard.render.report_json import finding_fields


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
        "quotes": found.quotes,
        "next": found.next_step or None,
    }


def render(explanation: Explanation) -> str:
    document = {
        "schema": SCHEMA,
        "logs": explanation.logs,
        "unread": [{"file": file, "cause": cause} for file, cause in explanation.unread],
        "ended_by": explanation.ending and ending.fields(explanation.ending),
        "findings": [_finding(found, explanation) for found in explanation.findings],
        "notes": explanation.notes,
    }
    return dumps(document)
