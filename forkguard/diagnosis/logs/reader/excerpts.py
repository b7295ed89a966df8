"""Picks the parts of a log to parse: its start, its end, and the text around known phrases.

Parsing is far slower than searching, so this is what makes a large log fast.
"""

from __future__ import annotations

import functools
from typing import Callable, Collection, Iterable, Iterator, NamedTuple, Sequence

from ahocorasick_rs import AhoCorasick, Implementation

_EDGE = 32 << 10  # The start has the job's settings and the end its outcome.
_MESSAGE_CONTEXT, _SAMPLE_CONTEXT, _CLUE_CONTEXT = 8 << 10, 2 << 10, 256
# How much text is parsed for one phrase. After that, only its last match in each chunk is.
_MESSAGE_BUDGET, _CLUE_BUDGET = 3 << 20, 64 << 10
_MAX_EXCERPT, _OVERLAP = 256 << 10, 16 << 10
_MOST_SINGLE_LINES = 1 << 15
_MAX_PHRASE, _MAX_LINE = 64, 4 << 10


class Excerpt(NamedTuple):
    first_line: int
    text: str
    repeats_up_to: int = 0  # Lines up to this number were in the previous excerpt too.
    numbers: Sequence[int] = ()  # of its lines, if they are not adjacent in the log


class Extractor(NamedTuple):
    """Takes out text that must never be sampled. It is given each chunk that holds its phrase."""

    phrase: str
    # (buffer, offset of its new text, number of its first line) -> the buffer without that text
    extract: Callable[[str, int, int], str]


@functools.lru_cache(maxsize=None)
def _automaton(phrases: tuple[str, ...]) -> AhoCorasick:
    # The DFA is nearly three times as fast as the default.
    return AhoCorasick(phrases, store_patterns=True, implementation=Implementation.DFA)


class ExcerptFinder:
    """Finds one log's excerpts: the lines around a message, and only the line of a clue.

    Past its budget, a phrase in `from_each_rank` still gets its own lines, with nothing around.
    """

    def __init__(
        self,
        messages: Collection[str],
        clues: Collection[str],
        from_each_rank: Collection[str] = (),
    ) -> None:
        self._from_each_rank = frozenset(from_each_rank)
        self._single_lines: set[int] = set()  # their offsets in the current buffer
        self._single_lines_left = _MOST_SINGLE_LINES
        self.has_missed_a_rank = False
        self._messages = frozenset(messages)
        self._budgets = {
            **dict.fromkeys(clues, _CLUE_BUDGET),
            **dict.fromkeys(messages, _MESSAGE_BUDGET),
        }
        self._search = _automaton(tuple(self._budgets)).find_matches_as_strings
        self._pending: Excerpt | None = None
        self.has_sampled = False

    def _spans_around(self, phrase: str, buffer: str, start: int) -> Iterator[tuple[int, int]]:
        is_message = phrase in self._messages
        context = _MESSAGE_CONTEXT if is_message else _CLUE_CONTEXT
        at, covered = buffer.find(phrase, start), 0
        while at >= 0 and self._budgets[phrase] > 0:
            self._budgets[phrase] -= at + context - max(covered, at - context)
            covered = at + context
            yield at - context, covered
            at = buffer.find(phrase, at + context // 2)
        if at >= 0:
            self.has_sampled |= is_message
            last, context = buffer.rfind(phrase), min(context, _SAMPLE_CONTEXT)
            yield last - context, last + context // 2
        while at >= 0 and phrase in self._from_each_rank and not self.has_missed_a_rank:
            self._single_lines.add(_line_start(buffer, at))
            self._single_lines_left -= 1
            self.has_missed_a_rank = not self._single_lines_left
            at = buffer.find(phrase, at + 1)

    def _take_single_lines(
        self, buffer: str, number: int, read: Sequence[tuple[int, int]]
    ) -> Iterator[Excerpt]:
        """`number` is that of the buffer's first line. The spans in `read` get excerpts anyway."""
        starts = sorted(at for at in self._single_lines if not any(a <= at < b for a, b in read))
        self._single_lines = set()
        numbers = []
        for previous, start in zip([0, *starts], starts):
            number += buffer.count("\n", previous, start)
            numbers.append(number)
        lines = (buffer[start : start + _MAX_LINE].partition("\n")[0] for start in starts)
        yield from [Excerpt(numbers[0], "\n".join(lines), numbers=numbers)] if numbers else []

    def _flush(self) -> Iterator[Excerpt]:
        if self._pending:
            text = self._pending.text
            # End with a whole line: half of one could turn rank 12 into rank 1.
            end = text.rfind("\n", -_CLUE_CONTEXT // 2) + 1
            yield self._pending._replace(text=text[:end] if end else text)
        self._pending = None

    def _append(self, number: int, text: str) -> Iterator[Excerpt]:
        excerpt = self._pending or Excerpt(number, "")
        number, text, repeats_up_to, _ = excerpt._replace(text=excerpt.text + text)
        while len(text) > _MAX_EXCERPT:
            end = _line_start(text, _MAX_EXCERPT)
            yield Excerpt(number, text[:end], repeats_up_to)
            start = _line_start(text, end - _OVERLAP)
            repeats_up_to = number + text.count("\n", 0, end - 1)
            number, text = number + text.count("\n", 0, start), text[start:]
        self._pending = Excerpt(number, text, repeats_up_to)

    def find(self, chunks: Iterable[str], extractor: Extractor | None = None) -> Iterator[Excerpt]:
        # `buffer` is the previous chunk's tail plus this chunk. `taken` and `wanted` are offsets in
        # it: how far the text is in excerpts already, and how far a match has asked for it.
        tail, tail_line, taken, wanted = "", 1, 0, _EDGE
        for chunk in chunks:
            buffer = tail + chunk
            spans = [(taken, wanted)] if wanted > taken else []
            phrases = set(self._search(buffer[max(0, len(tail) - _MAX_LINE) :], overlapping=True))
            if extractor and extractor.phrase in phrases:
                buffer = extractor.extract(buffer, len(tail), tail_line)
            for phrase in phrases:
                spans += self._spans_around(phrase, buffer, max(0, len(tail) - _MAX_PHRASE))

            counted, number, spans = 0, tail_line, _merged(spans)
            yield from self._take_single_lines(buffer, tail_line, spans)
            for start, end in spans:
                wanted = max(wanted, end)
                start, end = max(_line_start(buffer, start), taken), min(end, len(buffer))
                if start >= end:
                    continue
                if start > taken:
                    yield from self._flush()
                number, counted = number + buffer.count("\n", counted, start), start
                yield from self._append(number, buffer[start:end])
                taken = end

            tail = buffer[-_EDGE:]
            dropped = len(buffer) - len(tail)
            tail_line = number + buffer.count("\n", counted) - tail.count("\n")
            taken, wanted = taken - dropped, wanted - dropped

        start = taken
        if taken < 0:
            yield from self._flush()
            start = tail.find("\n", 0, _MAX_LINE) + 1
        yield from self._append(tail_line + tail.count("\n", 0, start), tail[start:])
        if self._pending:
            yield self._pending


def _line_start(text: str, at: int) -> int:
    if at <= 0:
        return 0
    return text.rfind("\n", max(0, at - _MAX_LINE), at) + 1 or at


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
