"""Cuts a log down to its start, its end, and the surroundings of the phrases that we know."""

from __future__ import annotations

from typing import Callable, Collection, Iterable, Iterator, NamedTuple

from forkguard.diagnosis.logs import search

EDGE = 32 << 10  # Always read: settings stand at the start, and the outcome at the end.
_MESSAGE_REACH = 8 << 10
_SAMPLE_REACH = 2 << 10
_CLUE_REACH = 256
# What one phrase may have read in full. After that, only its last place in each chunk is.
_MESSAGE_ALLOWANCE = 3 << 20
_CLUE_ALLOWANCE = 64 << 10
_LARGEST = 256 << 10
_OVERLAP = 16 << 10
_LONGEST_PHRASE = 64
_LONGEST_LINE = 4 << 10


class Excerpt(NamedTuple):
    first_number: int
    data: bytes
    read_before: int = 0  # Lines up to this number were in the previous excerpt too.


class Sieve(NamedTuple):
    """Takes out of a log what must not be sampled. It sees each chunk that holds its phrase."""

    phrase: bytes
    sift: Callable[[bytes, int, int], bytes]  # a buffer, where its news begins, its first line


class Cutter:
    """Serves one log. A message needs its surroundings; a clue, only its line."""

    def __init__(self, messages: Collection[bytes], clues: Collection[bytes]) -> None:
        self._messages = frozenset(messages)
        self._allowances = {
            **dict.fromkeys(clues, _CLUE_ALLOWANCE),
            **dict.fromkeys(messages, _MESSAGE_ALLOWANCE),
        }
        self._phrases = tuple(self._allowances)
        self._open: Excerpt | None = None
        self.has_sampled = False

    def _spans_around(self, phrase: bytes, buffer: bytes, start: int) -> Iterator[tuple[int, int]]:
        is_message = phrase in self._messages
        reach = _MESSAGE_REACH if is_message else _CLUE_REACH
        at, covered = buffer.find(phrase, start), 0
        while at >= 0 and self._allowances[phrase] > 0:
            self._allowances[phrase] -= at + reach - max(covered, at - reach)
            covered = at + reach
            yield at - reach, covered
            at = buffer.find(phrase, at + reach // 2)
        if at >= 0:
            self.has_sampled |= is_message
            last, reach = buffer.rfind(phrase), min(reach, _SAMPLE_REACH)
            yield last - reach, last + reach // 2

    def _close(self) -> Iterator[Excerpt]:
        if self._open:
            data = self._open.data
            # Half a line could turn rank 12 into rank 1.
            end = data.rfind(b"\n", -_CLUE_REACH // 2) + 1
            yield self._open._replace(data=data[:end] if end else data)
        self._open = None

    def _extend(self, number: int, data: bytes) -> Iterator[Excerpt]:
        excerpt = self._open or Excerpt(number, b"")
        number, data, read_before = excerpt._replace(data=excerpt.data + data)
        while len(data) > _LARGEST:
            end = _line_start(data, _LARGEST)
            yield Excerpt(number, data[:end], read_before)
            start = _line_start(data, end - _OVERLAP)
            read_before = number + data.count(b"\n", 0, end - 1)
            number, data = number + data.count(b"\n", 0, start), data[start:]
        self._open = Excerpt(number, data, read_before)

    def cut(self, chunks: Iterable[bytes], sieve: Sieve | None = None) -> Iterator[Excerpt]:
        # Offsets count from the start of `buffer`, which is the last chunk's end and this chunk.
        kept, kept_number, taken, wanted = b"", 1, 0, EDGE
        for chunk in chunks:
            buffer = kept + chunk
            spans = [(taken, wanted)] if wanted > taken else []
            phrases = search.present(self._phrases, buffer)
            if sieve and sieve.phrase in phrases:
                buffer = sieve.sift(buffer, len(kept), kept_number)
            for phrase in phrases:
                spans += self._spans_around(phrase, buffer, max(0, len(kept) - _LONGEST_PHRASE))

            counted, number = 0, kept_number
            for start, end in _merged(spans):
                wanted = max(wanted, end)
                start, end = max(_line_start(buffer, start), taken), min(end, len(buffer))
                if start >= end:
                    continue
                if start > taken:
                    yield from self._close()
                number, counted = number + buffer.count(b"\n", counted, start), start
                yield from self._extend(number, buffer[start:end])
                taken = end

            kept = buffer[-EDGE:]
            dropped = len(buffer) - len(kept)
            kept_number = number + buffer.count(b"\n", counted) - kept.count(b"\n")
            taken, wanted = taken - dropped, wanted - dropped

        start = taken
        if taken < 0:
            yield from self._close()
            start = kept.find(b"\n", 0, _LONGEST_LINE) + 1
        yield from self._extend(kept_number + kept.count(b"\n", 0, start), kept[start:])
        if self._open:
            yield self._open


def _line_start(data: bytes, at: int) -> int:
    if at <= 0:
        return 0
    return data.rfind(b"\n", max(0, at - _LONGEST_LINE), at) + 1 or at


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
