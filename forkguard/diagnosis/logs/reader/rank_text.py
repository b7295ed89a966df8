"""An excerpt's lines sorted by rank, so that interleaved output breaks no message."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from typing import Iterable, Sequence

from forkguard.diagnosis.logs.reader.lines import Line
from forkguard.diagnosis.logs.reader.quotes import QUOTE_LENGTH, Quote

_RANK_BOUNDARY = "\0"


def without_spaces(text: str) -> str:
    return "".join(text.split())


class View:
    """Many lines as one string, which maps each position back to its line."""

    def __init__(self, file: str, lines: Sequence[Line], parts: Sequence[str]) -> None:
        self.file, self.text, self._lines = file, "".join(parts), lines
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def _index(self, position: int) -> int:
        return min(bisect_right(self._starts, position), len(self._lines)) - 1

    def line_at(self, position: int) -> Line:
        return self._lines[self._index(position)]

    def quote_at(self, position: int) -> Quote:
        index = self._index(position)
        line, before = self._lines[index], self.text[self._starts[index] : position]
        offset = len(without_spaces(before)) if len(line.body) > QUOTE_LENGTH else 0
        return Quote(self.file, line.number, line.body, offset)

    def around(self, start: int, end: int, distance: int) -> str:
        """Return the text near a match that the same rank wrote."""
        before = self.text[max(0, start - distance) : start].rpartition(_RANK_BOUNDARY)[2]
        return before + self.text[start : end + distance].partition(_RANK_BOUNDARY)[0]


class RankText:
    """`spaced` is the text as written. `compact` has no white space, so wrapping cannot change it.

    In both, a NUL separates one rank's text from the next.
    """

    def __init__(self, file: str, lines: Iterable[Line], is_log_start: bool = False) -> None:
        ordered = sorted(lines, key=lambda line: -1 if line.rank is None else line.rank)
        spaced, compact = [], []
        for line, after in itertools.zip_longest(ordered, ordered[1:]):
            is_last = after is None or after.rank != line.rank
            spaced.append(line.body + (f"\n{_RANK_BOUNDARY}\n" if is_last else after.separator))
            compact.append(without_spaces(line.body) + _RANK_BOUNDARY * is_last)
        self.spaced, self.compact = View(file, ordered, spaced), View(file, ordered, compact)
        self.is_log_start = is_log_start
