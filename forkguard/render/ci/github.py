"""Workflow commands, which a GitHub runner turns into annotations on the offending lines."""

from __future__ import annotations

from typing import Iterable, Iterator

from forkguard._util.text import printable
from forkguard.render.layout import join
from forkguard.render.outcome import Item, Outcome

_IN_MESSAGE = {ord(character): f"%{ord(character):02X}" for character in "%\r\n"}
_IN_PROPERTY = {**_IN_MESSAGE, ord(":"): "%3A", ord(","): "%2C"}


def _annotation(fails: bool, lines: Iterable[str], **properties: object) -> str:
    listed = ",".join(
        f"{name}={printable(str(value)).translate(_IN_PROPERTY)}"
        for name, value in properties.items()
    )
    message = "\n".join(map(printable, lines)).translate(_IN_MESSAGE)
    return f"::{'error' if fails else 'warning'} {listed}::{message}\n"


def _item(item: Item) -> str:
    # An accepted finding would annotate every pull request, and GitHub shows few per step.
    if item.finding.accepted:
        return join([f"forkguard: accepted by {item.finding.accepted}: {item.label}"])
    frame = item.repository_line
    place = {"file": frame.file, "line": max(frame.line, 1)} if frame else {}
    return _annotation(item.fails, item.lines, **place, title=f"forkguard: {item.finding.problem}")


def _commands(outcome: Outcome) -> Iterator[str]:
    for gap in outcome.gaps:
        yield _annotation(outcome.gaps_fail, [gap], title="forkguard: not everything was seen")
    yield from map(_item, outcome.items)
    yield join(f"forkguard: {line}" for line in (*outcome.notes, outcome.conclusion))


def render(outcome: Outcome) -> str:
    return "".join(_commands(outcome))
