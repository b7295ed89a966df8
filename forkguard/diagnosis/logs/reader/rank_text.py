"""An excerpt with each rank's lines put together, so that interleaving breaks no message."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from typing import Iterable, Sequence

from forkguard._util.masking.logs import masked
from forkguard.diagnosis.logs.lines import Line

BETWEEN_RANKS = "\0"
_QUOTED = 200


def squeezed(text: str) -> str:
    return "".join(text.split())


class View:
    """One text made of many lines, which knows the line of each position."""

    def __init__(self, lines: Sequence[Line], parts: Sequence[str]) -> None:
        self._lines = lines
        self._starts = [0, *itertools.accumulate(map(len, parts))]
        self.text = "".join(parts)

    def _index(self, position: int) -> int:
        return min(bisect_right(self._starts, position), len(self._lines)) - 1

    def line_at(self, position: int) -> Line:
        return self._lines[self._index(position)]

    def quote_at(self, position: int) -> str:
        index = self._index(position)
        body = self._lines[index].body
        if len(body) <= _QUOTED:
            return masked(body).strip()
        start = max(0, self._column(index, position) - _QUOTED // 5)
        end = start + _QUOTED
        return "..." * (start > 0) + masked(body, start, end).strip() + "..." * (end < len(body))

    def _column(self, index: int, position: int) -> int:
        body, size = self._lines[index].body, self._starts[index + 1] - self._starts[index]
        offset = position - self._starts[index]
        if size >= len(body):
            return offset
        column = offset  # White space was dropped: step on by as much as has been passed over.
        missing = offset - len(squeezed(body[:column]))
        while missing > 0 and column < len(body):
            column, missing = column + missing, missing - len(squeezed(body[column:][:missing]))
        return column

    def around(self, start: int, end: int, reach: int) -> str:
        """Return the text near a match, as far as the same rank wrote it."""
        before = self.text[max(0, start - reach) : start].rpartition(BETWEEN_RANKS)[2]
        return before + self.text[start : end + reach].partition(BETWEEN_RANKS)[0]


class Passage:
    """`spaced` is the text as written. `tight` has no white space, so wrapping cannot change it."""

    def __init__(self, lines: Iterable[Line]) -> None:
        ordered = sorted(lines, key=lambda line: -1 if line.rank is None else line.rank)
        spaced, tight = [], []
        for line, following in itertools.zip_longest(ordered, ordered[1:]):
            is_last = following is None or following.rank != line.rank
            spaced.append(line.body + (f"\n{BETWEEN_RANKS}\n" if is_last else following.joint))
            tight.append(squeezed(line.body) + BETWEEN_RANKS * is_last)
        self.spaced = View(ordered, spaced)
        self.tight = View(ordered, tight)
