"""Reads every log into one collection of sightings."""

from __future__ import annotations

import functools
import itertools
import os
from typing import Iterable, Iterator, Sequence

from forkguard._util.text import some_of
from forkguard.diagnosis.logs import (
    files,
    lines,
    own_messages,
    pieces,
    signs,
    stall_words,
    stalls,
    tracebacks,
)
from forkguard.diagnosis.logs.excerpts import Cutter, Excerpt, Sieve
from forkguard.diagnosis.logs.lines import Line
from forkguard.diagnosis.logs.passage import Passage
from forkguard.diagnosis.logs.sightings import Sighting, Sightings
from forkguard.errors import InputError

_OTHER_PHRASES = (*stalls.PHRASES, *tracebacks.PHRASES, *own_messages.PHRASES)
MESSAGE_PHRASES = [text.encode() for text in (*signs.phrases_of(signs.MESSAGES), *_OTHER_PHRASES)]
CLUE_PHRASES = [text.encode() for text in (*signs.phrases_of(signs.CLUES), *signs.SIZE_PHRASES)]

_CARRIED_PER_RANK = 24
_MOST_CARRIED = 50_000


def _carried(previous: Sequence[Line], excerpt: Excerpt) -> list[Line]:
    """Keep each rank's last lines: among many ranks, one message outspans the overlap."""
    by_rank: dict[int | None, list[Line]] = {}
    for line in previous[-_MOST_CARRIED:] if excerpt.read_before else ():
        if line.number < excerpt.first_number:
            by_rank.setdefault(line.rank, []).append(line)
    return [line for own in by_rank.values() for line in own[-_CARRIED_PER_RANK:]]


def _sightings(parsed: Sequence[Line], excerpt: Excerpt, name: str) -> Iterator[Sighting]:
    # Our advice names variables and libraries, which is no evidence that the job had them.
    theirs = Passage(line for line in parsed if not line.is_ours)
    yield from signs.find(theirs, name, is_start=excerpt.first_number == 1)
    # These would look new when read again without their start.
    for seen in itertools.chain(tracebacks.find(theirs, name), stalls.find(theirs, name)):
        if seen.last_line > excerpt.read_before or seen.last_line == excerpt.first_number:
            yield seen
    ours = Passage(line for line in parsed if line.is_ours)
    yield from own_messages.find(ours, name)
    yield from stall_words.find(ours, name)


class Reading:
    def __init__(self, paths: Iterable[str]) -> None:
        self.seen = Sightings()
        self.pieces = pieces.Collector()
        self.logs: list[str] = []
        self.unread: list[tuple[str, str]] = []  # a name and the cause
        self.notes: list[str] = []
        self.has_sampled = False
        for path in dict.fromkeys(paths):
            if path != files.STDIN and os.path.isdir(path):
                self._read_directory(path)
            else:
                self._read_file(path, may_be_no_log=False)

    def _read_directory(self, directory: str) -> None:
        def refuse(error: OSError) -> None:
            self.unread.append((error.filename, error.strerror or str(error)))

        before = len(self.logs) + len(self.unread)
        paths = files.files_below(directory, refuse)
        skipped = [path for path in paths if not self._read_file(path, may_be_no_log=True)]
        if len(self.logs) + len(self.unread) == before:
            self.unread.append((directory, "it holds no log: it is empty, or its files are binary"))
        elif skipped:
            self.notes.append(f"Passed over as empty or binary: {some_of(skipped)}.")

    def _read_file(self, path: str, may_be_no_log: bool) -> bool:
        """Return False for a file that is no log."""
        name = "stdin" if path == files.STDIN else path
        if name in self.logs:
            return True
        failures: list[InputError] = []

        def chunks() -> Iterator[bytes]:
            """End at a failure, so that what came before it is still read."""
            try:
                yield from files.read(path, MESSAGE_PHRASES)
            except InputError as error:
                failures.append(error)

        cutter, has_text = Cutter(MESSAGE_PHRASES, CLUE_PHRASES), False
        parsed: list[Line] = []
        sieve = Sieve(pieces.PHRASE, functools.partial(self.pieces.sift, name))
        for excerpt in cutter.cut(chunks(), sieve):
            has_text = has_text or bool(excerpt.data)
            parsed = _carried(parsed, excerpt)
            parsed += lines.parse(excerpt.data, excerpt.first_number, files.rank_in_path(path))
            self.seen.add(_sightings(parsed, excerpt, name), excerpt.read_before)
            self.pieces.mend(name, parsed)
            if parsed:
                self.seen.last_lines[name] = parsed[-1].number
        self.has_sampled |= cutter.has_sampled
        if has_text:
            self.logs.append(name)
        is_log = not any(isinstance(error, files.NotALogError) for error in failures)
        if is_log or not may_be_no_log:
            self.unread += [(name, str(error)) for error in failures]
        return is_log
