"""Puts together the records that csrc/stalls/stall_message.c prints in pieces. None is sampled."""

from __future__ import annotations

import binascii
import json
import re
import zlib
from typing import Iterator, NamedTuple, Sequence

from forkguard.diagnosis.logs.lines import Line
from forkguard.diagnosis.logs.passage import Passage
from forkguard.records.sites import Record, required

PHRASE = b"forkguard["

_NAME = r"([0-9a-f]{16}):(\d{1,3})/(\d{1,3}):"
_DIGITS = r"[A-Za-z0-9+/=]"
_FULL_PIECE = 800
# A word wrapper moves a short piece whole to the line after "data".
_PIECE = re.compile(rf"data\s{{1,11}}{_NAME}({_DIGITS}{{0,{_FULL_PIECE}}})(;?)".encode())
_TIGHT_PIECE = re.compile(rf"data{_NAME}({_DIGITS}{{1,{_FULL_PIECE}}});")
_TAIL = re.compile(rf"^({_DIGITS}{{0,{_FULL_PIECE}}});\r?$".encode(), re.M)
_NEEDLESS_ESCAPES = {b"\\/": b"/", b"\\u003d": b"=", b"\\u003D": b"=", b"\\u002B": b"+"}
_LONGEST_LINE = 1 << 10
_TAIL_REACH, _TAILS_TRIED = 16 << 10, 3
_MOST_VARIANTS, _MOST_GUESSES = 8, 64
_MOST_UNFINISHED = 8192
_MOST_NAMES = 1 << 17
_MOST_PROCESSES = 1 << 15
_MOST_BYTES = 64 << 20


class Printed(NamedTuple):
    file: str
    line: int
    data: bytes


class _Unfinished(NamedTuple):
    file: str
    line: int
    variants: dict[int, list[bytes]]  # by position. A log may hold a damaged copy and a whole one.


def _readings(variants: list[list[bytes]]) -> Iterator[bytes]:
    texts = [b""]
    for choices in variants:
        texts = [text + choice for text in texts for choice in choices][:_MOST_GUESSES]
    for text in texts:
        try:
            yield binascii.a2b_base64(text)
        except binascii.Error:
            continue


def _guesses(buffer: bytes, head: re.Match[bytes]) -> Iterator[bytes]:
    """A launcher may pass on half a line, then other ranks' output, then the other half."""
    is_last = head[2] == head[3]
    tails = _TAIL.finditer(buffer, head.end(), head.end() + _TAIL_REACH)
    for _, tail in zip(range(_TAILS_TRIED), tails):
        if is_last:
            yield head[4].partition(b"forkguard")[0] + tail[1]
        elif len(head[4]) + len(tail[1]) >= _FULL_PIECE:
            yield head[4][: _FULL_PIECE - len(tail[1])] + tail[1]


class Collector:
    def __init__(self) -> None:
        self.by_process: dict[tuple[str, int], list[Printed]] = {}
        self.last_lines: dict[tuple[str, int], int] = {}  # Those of copies count too.
        self.has_dropped = False
        self.unreadable = 0
        self._unfinished: dict[bytes, _Unfinished] = {}
        self._writers: dict[bytes, tuple[str, int] | None] = {}  # of the finished records
        self._size = 0

    @property
    def damaged(self) -> int:
        return self.unreadable + len(self._unfinished)

    def sift(self, file: str, buffer: bytes, start: int, number: int) -> bytes:
        """Return the buffer without the whole pieces from `start` on, and with all its lines."""
        before, news = buffer[:start], buffer[start:]
        if b"data" not in buffer:
            return buffer
        if b"\\" in news:
            for escape, meaning in _NEEDLESS_ESCAPES.items():
                news = news.replace(escape, meaning)
            buffer = before + news
        kept: list[bytes] = []
        taken = counted = 0
        for piece in _PIECE.finditer(buffer, max(0, start - _LONGEST_LINE)):
            number, counted = number + buffer.count(b"\n", counted, piece.start()), piece.start()
            texts = [piece[4]] if piece[5] else list(_guesses(buffer, piece))
            self._add(piece[1], int(piece[2]), int(piece[3]), texts, file, number)
            if piece[5] and piece.start() >= start:
                kept += [buffer[taken : piece.start()], b"\n" * piece[0].count(b"\n")]
                taken = piece.end()
        return b"".join([*kept, buffer[taken:]])

    def mend(self, file: str, lines: Sequence[Line]) -> None:
        """Find the pieces that wrapping, colours or a launcher's tags have broken."""
        writers = {line.rank for line in lines if line.is_ours and "data" in line.body[:16]}
        view = Passage(line for line in lines if line.rank in writers).tight
        for piece in _TIGHT_PIECE.finditer(view.text):
            name, text = piece[1].encode(), piece[4].encode()
            number = view.line_at(piece.start()).number
            self._add(name, int(piece[2]), int(piece[3]), [text], file, number)

    def _add(
        self, name: bytes, position: int, count: int, texts: list[bytes], file: str, line: int
    ) -> None:
        if name in self._writers:
            writer = self._writers[name]
            if writer:
                self.last_lines[writer] = max(line, self.last_lines[writer])
            return
        if name not in self._unfinished and len(self._unfinished) >= _MOST_UNFINISHED:
            del self._unfinished[next(iter(self._unfinished))]
            self.unreadable += 1
        record = self._unfinished.setdefault(name, _Unfinished(file, line, {}))
        known = record.variants.setdefault(position, [])
        known[:] = list(dict.fromkeys(texts + known))[:_MOST_VARIANTS]
        variants = [record.variants.get(at + 1, []) for at in range(count)]
        for data in _readings(variants) if all(variants) else ():
            if zlib.crc32(data) == int(name[8:], 16):
                self._finish(name, Printed(record.file, record.line, data))
                return

    def _finish(self, name: bytes, printed: Printed) -> None:
        del self._unfinished[name]
        if len(self._writers) >= _MOST_NAMES:
            self._writers = dict(list(self._writers.items())[_MOST_NAMES // 2 :])
        self._writers[name] = None
        try:
            record = parsed(printed)
            process = required(record, "host", str), required(record, "pid", int)
        except (ValueError, RecursionError):
            self.unreadable += 1
            return
        if process not in self.by_process and len(self.by_process) >= _MOST_PROCESSES:
            self.has_dropped = True
            return
        if self._size > _MOST_BYTES:
            self.has_dropped = True
            self._forget_the_oldest()
        self._writers[name] = process
        self.last_lines[process] = max(printed.line, self.last_lines.get(process, 0))
        self.by_process.setdefault(process, []).append(printed)
        self._size += len(printed.data)

    def _forget_the_oldest(self) -> None:
        """A rank that spoke once and then hung keeps its words, however much the others say."""
        while self._size > _MOST_BYTES * 3 // 4:
            room = max(map(len, self.by_process.values())) // 2
            for own in self.by_process.values():
                excess = max(0, len(own) - room)
                self._size -= sum(len(printed.data) for printed in own[:excess])
                del own[:excess]


def parsed(printed: Printed) -> Record:
    record: Record = json.loads(printed.data.decode(errors="replace"))
    return record
