"""SARIF for GitHub's code scanning, which opens an alert even for a suppressed result."""

from __future__ import annotations

from forkguard.render import as_sarif
from forkguard.render.outcome import Outcome


def render(outcome: Outcome) -> str:
    items = tuple(item for item in outcome.items if not item.finding.accepted)
    return as_sarif.render(outcome._replace(items=items))
