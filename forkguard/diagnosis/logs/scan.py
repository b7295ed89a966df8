"""Runs every signature over the logs."""

from __future__ import annotations

import functools
import os
import re
from typing import Iterable, Iterator, Sequence

from forkguard._util.text import some_of
from forkguard.diagnosis.endings.kinds import RULES
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.logs.matches import Match, Matches
from forkguard.diagnosis.logs.own import data_lines, messages
from forkguard.diagnosis.logs.problems import LOG_PROBLEMS
from forkguard.diagnosis.logs.programs import environment, job, launchers, silence, tracebacks
from forkguard.diagnosis.logs.reader import files, lines, text
from forkguard.diagnosis.logs.reader.excerpts import Excerpt, ExcerptFinder, Extractor
from forkguard.diagnosis.logs.reader.lines import Line
from forkguard.diagnosis.logs.reader.rank_text import RankText
from forkguard.diagnosis.logs.signatures import Parser, Signature
from forkguard.errors import InputError

SIGNATURES: Sequence[Signature | Parser] = [
    *(item for module in (environment, job, launchers, tracebacks) for item in module.SIGNATURES),
    *(item for problem in LOG_PROBLEMS.values() for item in problem.signatures),
    *(item for rule in RULES for item in rule.signatures),
]
MESSAGE_PHRASES = [
    p for item in (*SIGNATURES, messages.PARSER) if not item.is_clue for p in item.phrases
]
CLUE_PHRASES = [phrase for item in SIGNATURES if item.is_clue for phrase in item.phrases]
_RANK_PHRASES = [s.from_each_rank for s in SIGNATURES if isinstance(s, Signature)]
_CONTENT = re.compile("|".join([job.PROGRESS_PATTERN, *map(re.escape, MESSAGE_PHRASES)]))

_CARRIED_PER_RANK, _MAX_CARRIED = 24, 50_000


def _carried_over(previous: Sequence[Line], excerpt: Excerpt) -> list[Line]:
    """Keep each rank's last lines. With many ranks, one message is longer than the overlap."""
    recent = previous[-_MAX_CARRIED:] if excerpt.repeats_up_to else ()
    by_rank = group_by((x for x in recent if x.number < excerpt.first_line), lambda x: x.rank)
    return [line for own in by_rank.values() for line in own[-_CARRIED_PER_RANK:]]


def _matches(parsed: Sequence[Line], excerpt: Excerpt, name: str) -> Iterator[Match]:
    # Our own advice names variables and libraries, which is no evidence that the job had them.
    theirs = RankText(name, (line for line in parsed if not line.is_ours), excerpt.first_line == 1)
    for signature in SIGNATURES:
        for match in signature.find(theirs):
            # In the overlap, a traceback or a list that has lost its start would look new.
            is_new = (
                match.last_line > excerpt.repeats_up_to or match.last_line == excerpt.first_line
            )
            if is_new or isinstance(signature, Signature):
                yield match
    yield from silence.find(name, excerpt.first_line, excerpt.text)
    yield from messages.PARSER.find(RankText(name, (line for line in parsed if line.is_ours)))


class Scan:
    def __init__(self, paths: Iterable[str]) -> None:
        self.matches = Matches()
        self.data = data_lines.DataLines()
        self.logs: list[str] = []
        self.unread: list[tuple[str, str]] = []  # a name and the cause
        self.notes: list[str] = []
        self._has_sampled = self._has_missed_a_rank = False
        for path in dict.fromkeys(paths):
            if path != text.STDIN and os.path.isdir(path):
                self._read_directory(path)
            elif error := self._read_file(path):
                self.unread.append((_name(path), str(error)))

    @property
    def is_complete(self) -> bool:
        return not (self._has_sampled or self.matches.has_dropped or self.data.has_dropped)

    @property
    def has_every_witness(self) -> bool:
        return not (self._has_missed_a_rank or self.matches.has_dropped or self.unread)

    def _read_directory(self, directory: str) -> None:
        before = len(self.logs) + len(self.unread)
        paths, skipped, errors = files.list_directory(directory)
        self.unread += [(error.filename, error.strerror or str(error)) for error in errors]
        for path in paths:
            error = self._read_file(path)
            # A checkpoint among the logs is no error, but an unreadable rank-3.log.lz4 is.
            is_data = isinstance(error, text.BinaryLogError) and not files.is_named_like_a_log(path)
            if is_data or isinstance(error, text.EmptyLogError):
                skipped.append(path)
            elif error:
                self.unread.append((path, str(error)))
        if len(self.logs) + len(self.unread) == before:
            self.unread.append((directory, "it holds no log: it is empty, or its files are binary"))
        elif skipped:
            self.notes.append(f"Skipped as empty, binary, hidden or special: {some_of(skipped)}.")

    def _read_file(self, path: str) -> InputError | None:
        """Return the error that stopped the reading. The text before it has been scanned."""
        name, rank, failure = _name(path), files.rank_in_path(path), None
        if name in self.logs:
            return None

        def chunks() -> Iterator[str]:
            nonlocal failure
            try:
                yield from text.read(path, MESSAGE_PHRASES)
            except InputError as error:
                failure = error

        finder, has_text = ExcerptFinder(MESSAGE_PHRASES, CLUE_PHRASES, _RANK_PHRASES), False
        extractor = Extractor(data_lines.PHRASE, functools.partial(self.data.extract, name))
        parsed: list[Line] = []
        for excerpt in finder.find(chunks(), extractor):
            has_text = has_text or bool(excerpt.text)
            if excerpt.numbers:
                self.matches.add(_matches(lines.parse(excerpt, rank, _CONTENT), excerpt, name), 0)
                continue
            parsed = _carried_over(parsed, excerpt) + lines.parse(excerpt, rank, _CONTENT)
            self.matches.add(_matches(parsed, excerpt, name), excerpt.repeats_up_to)
            self.data.add_broken(name, parsed)
            if parsed:
                self.matches.last_lines[name] = parsed[-1].number
        self._has_sampled |= finder.has_sampled
        self._has_missed_a_rank |= finder.has_missed_a_rank
        if has_text:
            self.logs.append(name)
        return failure


def _name(path: str) -> str:
    return "stdin" if path == text.STDIN else path
