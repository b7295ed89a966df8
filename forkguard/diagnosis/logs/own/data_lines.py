"""Reassembles the records that csrc/stalls/report.c prints as `data` lines.

A line holds ID:PART/PARTS:BASE64; and the last 8 digits of the id are the record's CRC-32.
"""

from __future__ import annotations

import binascii
import json
import re
import zlib
from typing import NamedTuple, Sequence, Tuple

from forkguard.diagnosis.logs.reader.lines import Line
from forkguard.diagnosis.logs.reader.rank_text import RankText
from forkguard.records.dumps import ProcessKey
from forkguard.records.sites import Record, optional, required

PHRASE = "forkguard["

# A word wrapper may move the part to the line after "data".
_PART = re.compile(r"data\s{0,11}([0-9a-f]{16}):(\d{1,3})/(\d{1,3}):([A-Za-z0-9+/=]{1,800});")
_JSON_ESCAPES = {"\\/": "/", "\\u003d": "=", "\\u003D": "=", "\\u002B": "+"}
_Source = Tuple[ProcessKey, str]  # with the type of a record
_MAX_LINE = 1 << 10
_RECORDS_IN_DUMP = 5  # a process and the children that it prints
_MAX_INCOMPLETE, _MAX_IDS, _MAX_PROCESSES, _MAX_BYTES = 1 << 13, 1 << 17, 1 << 15, 64 << 20


class PrintedRecord(NamedTuple):
    file: str
    line: int
    data: bytes  # Kept unparsed, since that takes far less memory.

    def parse(self) -> Record:
        record: Record = json.loads(self.data.decode(errors="replace"))
        return record


class DataLines:
    """Never samples: one missing rank's record may stand among thousands of waiting ranks'."""

    def __init__(self) -> None:
        self.by_process: dict[ProcessKey, list[PrintedRecord]] = {}
        self.last_lines: dict[_Source, int] = {}  # counting copies of a record too
        self.has_dropped = False
        self.unreadable = 0
        self._incomplete: dict[str, tuple[str, int, dict[int, str]]] = {}  # file, line and parts
        self._sources: dict[str, _Source | None] = {}  # of each complete record
        self._size = 0

    @property
    def damaged(self) -> int:
        return self.unreadable + len(self._incomplete)

    def extract(self, file: str, buffer: str, start: int, number: int) -> str:
        """Take the intact parts out of the buffer from `start` on. Line numbers do not change."""
        if "\\" in buffer and "data" in buffer:
            for escape, character in _JSON_ESCAPES.items():
                buffer = buffer[:start] + buffer[start:].replace(escape, character)
        kept: list[str] = []
        taken = counted = 0
        for part in _PART.finditer(buffer, max(0, start - _MAX_LINE)):
            number, counted = number + buffer.count("\n", counted, part.start()), part.start()
            self._add(part, file, number)
            if part.start() >= start:
                kept += [buffer[taken : part.start()], "\n" * part[0].count("\n")]
                taken = part.end()
        return "".join([*kept, buffer[taken:]])

    def add_broken(self, file: str, lines: Sequence[Line]) -> None:
        """Find the parts that wrapping, colours or a launcher's labels have broken up."""
        writers = {line.rank for line in lines if line.is_ours and "data" in line.body[:16]}
        view = RankText(file, (line for line in lines if line.rank in writers)).compact
        for part in _PART.finditer(view.text):
            self._add(part, file, view.line_at(part.start()).number)

    def _add(self, part: re.Match[str], file: str, line: int) -> None:
        name, position, count = part[1], int(part[2]), int(part[3])
        if name in self._sources:
            if source := self._sources[name]:
                self.last_lines[source] = max(line, self.last_lines[source])
            return
        if name not in self._incomplete and len(self._incomplete) >= _MAX_INCOMPLETE:
            del self._incomplete[next(iter(self._incomplete))]
            self.unreadable += 1
        file, line, parts = self._incomplete.setdefault(name, (file, line, {}))
        parts[position] = part[4]  # A later copy replaces a damaged one.
        try:
            data = binascii.a2b_base64("".join([parts[at + 1] for at in range(count)]))
        except (KeyError, binascii.Error):
            return
        if zlib.crc32(data) == int(name[8:], 16):
            del self._incomplete[name]
            self._store(name, PrintedRecord(file, line, data))

    def _store(self, name: str, printed: PrintedRecord) -> None:
        if len(self._sources) >= _MAX_IDS:
            self._sources = dict(list(self._sources.items())[_MAX_IDS // 2 :])
        self._sources[name] = None
        try:
            record = printed.parse()
            host, pid = required(record, "host", str), required(record, "pid", int)
            process = host, pid, optional(record, "pid_namespace", int)
            source = process, required(record, "type", str)
        except (ValueError, RecursionError):
            self.unreadable += 1
            return
        if process not in self.by_process and len(self.by_process) >= _MAX_PROCESSES:
            self.has_dropped = True
            return
        if self._size > _MAX_BYTES:
            self.has_dropped = True
            self._drop_oldest()
        self._sources[name] = source
        self.last_lines[source] = max(printed.line, self.last_lines.get(source, 0))
        self.by_process.setdefault(process, []).append(printed)
        self._size += len(printed.data)

    def _drop_oldest(self) -> None:
        """A missing rank's last dump, with its children, is the last to go."""
        every = list(self.by_process.values())
        waiting = [own for own in every if own and own[-1].parse().get("waiting")]
        for processes, fewest in (every, _RECORDS_IN_DUMP), (waiting, 0), (every, 0):
            limit = max(map(len, processes), default=0)
            while self._size > _MAX_BYTES * 3 // 4 and limit > fewest:
                limit = max(fewest, limit // 2)
                for records in processes:
                    excess = max(0, len(records) - limit)
                    self._size -= sum(len(printed.data) for printed in records[:excess])
                    del records[:excess]
