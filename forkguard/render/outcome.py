"""A report or an explanation as a pipeline sees it: what was found, and what fails the gate."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Iterable, NamedTuple

from forkguard._util.text import printable
from forkguard.diagnosis.model import Finding, reaches
from forkguard.records.sites import Frame
from forkguard.render import places

FORMATS = ("junit", "sarif", "code-scanning", "github", "markdown")


class Item(NamedTuple):
    finding: Finding
    fails: bool
    mark: Frame | None  # the line to mark, named from the top of the repository
    lines: tuple[str, ...]  # as on a terminal, the heading first

    @property
    def where(self) -> Frame | None:
        return self.mark or self.finding.where

    @property
    def label(self) -> str:
        return self.finding.problem + (f" at {self.where}" if self.where else "")


class Outcome(NamedTuple):
    conclusion: str
    items: tuple[Item, ...]
    gaps: tuple[str, ...]  # why a lack of findings would prove nothing
    gaps_fail: bool
    notes: tuple[str, ...]
    result: Any = None  # the Report or the Explanation
    verbose: bool = False

    @property
    def fails(self) -> bool:
        return bool(self.gaps and self.gaps_fail) or any(item.fails for item in self.items)


def item_of(finding: Finding, lines: Iterable[str], fail_on: str) -> Item:
    fails = reaches([finding], fail_on)
    return Item(finding, fails, places.line_to_mark(finding), tuple(map(printable, lines)))


def render(outcome: Outcome, format_name: str) -> str:
    module = import_module(f"forkguard.render.as_{format_name.replace('-', '_')}")
    return str(module.render(outcome))
