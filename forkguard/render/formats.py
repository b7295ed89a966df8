"""The output formats of `report` and `explain`.

To add one, write a module with `render(outcome: Outcome) -> str`, and give it a row in FORMATS.
"""

from __future__ import annotations

from importlib import import_module
from typing import Callable

from forkguard.diagnosis.model import Report
from forkguard.render import report_json, report_text
from forkguard.render.outcome import Outcome

Renderer = Callable[[Outcome], str]


def _text(outcome: Outcome) -> str:
    if isinstance(outcome.result, Report):
        return report_text.render(outcome.result, verbose=outcome.verbose)
    from forkguard.render import explanation_text  # `report` must not import the log reader.

    return explanation_text.render(outcome.result, verbose=outcome.verbose)


def _json(outcome: Outcome) -> str:
    if isinstance(outcome.result, Report):
        return report_json.render(outcome.result)
    from forkguard.render import explanation_json

    return explanation_json.render(outcome.result)


def _lazy(module: str, function: str = "render") -> Renderer:
    """Import a format's module only when it is used, to keep start-up fast."""
    return lambda outcome: getattr(import_module(f"forkguard.render.{module}"), function)(outcome)


FORMATS: dict[str, Renderer] = {
    "text": _text,
    "json": _json,
    "html": _lazy("html.page"),
    "junit": _lazy("ci.junit"),
    "sarif": _lazy("ci.sarif"),
    "code-scanning": _lazy("ci.sarif", "render_for_code_scanning"),
    "github": _lazy("ci.github"),
    "markdown": _lazy("ci.markdown"),
}
