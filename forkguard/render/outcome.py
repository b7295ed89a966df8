"""What every output format is given: a report or an explanation, and whether it fails."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterable, NamedTuple

from forkguard._util.text import printable
from forkguard.diagnosis.model import Finding, Report, reaches
from forkguard.records.sites import Frame
from forkguard.render.repository_line import line_to_annotate

if TYPE_CHECKING:
    from forkguard.diagnosis.logs.explanation import Explanation


class Item(NamedTuple):
    """One finding."""

    finding: Finding
    fails: bool
    repository_line: Frame | None  # the line to annotate, with a path from the repository root
    lines: tuple[str, ...]  # as on a terminal, the heading first

    @property
    def where(self) -> Frame | None:
        return self.repository_line or self.finding.where

    @property
    def label(self) -> str:
        return self.finding.problem + (f" at {self.where}" if self.where else "")


class Outcome(NamedTuple):
    result: Report | Explanation
    verbose: bool
    conclusion: str
    items: tuple[Item, ...]
    gaps: tuple[str, ...]  # parts of the job or of the input that were not seen
    gaps_fail: bool  # whether a gap makes the command fail
    notes: tuple[str, ...]

    @property
    def fails(self) -> bool:
        return bool(self.gaps and self.gaps_fail) or any(item.fails for item in self.items)


def item_of(finding: Finding, lines: Iterable[str], fail_on: str) -> Item:
    fails = reaches([finding], fail_on)
    return Item(finding, fails, line_to_annotate(finding), tuple(map(printable, lines)))
