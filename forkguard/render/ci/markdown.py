"""Markdown, for a job summary or a bug report.

Text from the job goes only into code spans and blocks. Backslash escapes are not enough: GitHub
finds links, mentions and issue numbers in escaped text too.
"""

from __future__ import annotations

import re
from typing import Iterable, Iterator

import forkguard
from forkguard._util.text import printable
from forkguard.render.layout import join
from forkguard.render.outcome import Item, Outcome

_IN_FULL, _IN_BRIEF = 20, 200  # Findings shown. GitHub limits an issue to 64 Ki characters.
_PLAIN_WORD = re.compile(r"\(?[A-Za-z0-9][A-Za-z0-9,'-]*\)?[.,;:]?")


def _backticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = printable(text)
    ticks = _backticks(text, 1)
    padding = " " if text.strip("` ") != text else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def _prose(text: str) -> str:
    words = printable(text).split()
    return " ".join(word if _PLAIN_WORD.fullmatch(word) else _code(word) for word in words)


def _block(lines: Iterable[str]) -> str:
    text = join(lines)
    fence = _backticks(text, 3)
    return f"{fence}text\n{text}{fence}"


def _heading(item: Item) -> str:
    finding = item.finding
    state = "Fails" if item.fails else "Accepted" if finding.accepted else "Warning"
    place = f" at {_code(str(item.where))}" if item.where else ""
    return f"{state}: {_prose(finding.problem)}{place}"


def _bullet(item: Item) -> str:
    reason = f", by {_prose(item.finding.accepted)}" if item.finding.accepted else ""
    return f"- {_heading(item)}{reason}"


def _paragraphs(outcome: Outcome) -> Iterator[str]:
    yield f"## forkguard: check {'failed' if outcome.fails else 'passed'}"
    yield from (f"**Not everything was seen.** {_prose(gap)}" for gap in outcome.gaps)
    if outcome.conclusion not in outcome.gaps:
        yield _prose(outcome.conclusion)
    items = sorted(outcome.items, key=lambda item: (bool(item.finding.accepted), not item.fails))
    in_full = [item for item in items if not item.finding.accepted][:_IN_FULL]
    for item in in_full:
        yield f"### {_heading(item)}"
        yield _block(item.lines)
    rest = items[len(in_full) :]
    if rest:
        yield "\n".join(map(_bullet, rest[:_IN_BRIEF]))
    if len(rest) > _IN_BRIEF:
        yield f"Not shown: {len(rest) - _IN_BRIEF:,} more. `--format json` lists all."
    if outcome.notes:
        yield _block(outcome.notes)
    yield f"Written by forkguard {forkguard.__version__}."


def render(outcome: Outcome) -> str:
    return "\n\n".join(_paragraphs(outcome)) + "\n"
