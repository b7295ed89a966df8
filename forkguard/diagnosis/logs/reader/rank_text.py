"""An excerpt's lines sorted by rank, so that interleaved output breaks no message."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from typing import Iterable, Sequence

from forkguard._util.masking.logs import masked
from forkguard.diagnosis.logs.reader.lines import Line

_RANK_BOUNDARY = "\0"
_QUOTE_LENGTH = 200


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

    def quote_at(self, position: int) -> str:
        index = self._index(position)
        body = self._lines[index].body
        if len(body) <= _QUOTE_LENGTH:
            return masked(body).strip()
        start = max(0, self._column(index, position) - _QUOTE_LENGTH // 5)
        end = start + _QUOTE_LENGTH
        return "..." * (start > 0) + masked(body, start, end).strip() + "..." * (end < len(body))

    def _column(self, index: int, position: int) -> int:
        body, offset = self._lines[index].body, position - self._starts[index]
        if self._starts[index + 1] - self._starts[index] >= len(body):
            return offset
        # This view has no white space, so the offset counts only the other characters.
        columns = (column for column, character in enumerate(body) if not character.isspace())
        return next(itertools.islice(columns, offset, None), len(body))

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
