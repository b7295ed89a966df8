"""Reads the ranks out of Horovod's four stall formats."""

from __future__ import annotations

import itertools
import re
from bisect import bisect_right
from typing import Iterator

from forkguard.diagnosis.logs.passage import Passage, View
from forkguard.diagnosis.logs.sightings import Sighting, sight
from forkguard.diagnosis.logs.signs import rank_list

PHRASES = ("[ready ranks:", "[missing ranks:", "Stalled ranks:", "Missing ranks:", "Stalled ops:")

_BY_OPERATION = re.compile(r"\[(ready|missing)ranks:([\d,]+)(?:\.\.\.)?\]")
_NEW_WARNING = re.compile(r"Stalledops:|remainderofranks|\0")
_HEADING = re.compile(r"(?:Stalled|Missing)\s*ranks\s*:")
_ADJOINING_ENTRY = re.compile(r"\s*(\d{1,7})!?\s*:\s*\[[^\]\0]*\]?")
_LINE_ENTRY = re.compile(r"^[ \t]*(\d{1,7})!?: \[[^\]\0]*\]?(?=[\s\"]*$)", re.M)
_WIDEST_GAP = 600  # Untagged output of other ranks can stand between two entries.


def _by_operation(view: View, file: str) -> Iterator[Sighting]:
    lists = list(_BY_OPERATION.finditer(view.text))
    starts = [match.start() for match in _NEW_WARNING.finditer(view.text)] if lists else []
    for (_, form), group in itertools.groupby(
        lists, key=lambda match: (bisect_right(starts, match.start()), match[1])
    ):
        matches = list(group)
        sets = [set(rank_list(text)) for text in {match[2] for match in matches}]
        listed = set.union(*sets)
        seen = sight(f"stall-{form}", view, matches[0].start(), file)
        # A rank has arrived only if it is ready for every operation.
        named = set.intersection(*sets) if form == "ready" else listed
        yield seen._replace(
            named=tuple(sorted(named)),
            detail=str(max(listed, default=0)),
            last_line=view.line_at(matches[-1].start()).number,
        )


def _entries(text: str, start: int, end: int) -> Iterator[re.Match[str]]:
    while True:
        entry = _ADJOINING_ENTRY.match(text, start, end) or _LINE_ENTRY.search(text, start, end)
        if not entry or entry.start() - start > _WIDEST_GAP or "\0" in text[start : entry.start()]:
            return
        yield entry
        start = entry.end()


def _by_rank(view: View, file: str) -> Iterator[Sighting]:
    headings = list(_HEADING.finditer(view.text))
    ends = [heading.start() for heading in headings[1:]] + [len(view.text)]
    for heading, end in zip(headings, ends):
        entries = list(_entries(view.text, heading.end(), end))
        named = tuple(sorted({int(entry[1]) for entry in entries}))
        for entry in entries[:3]:
            yield sight("stall-entry", view, entry.start(1), file)._replace(
                named=named, detail=entry[1]
            )
        if entries:
            yield sight("stall-missing", view, heading.start(), file)._replace(
                named=named,
                detail=str(named[-1]),
                last_line=view.line_at(entries[-1].end() - 1).number,
            )


def find(passage: Passage, file: str) -> Iterator[Sighting]:
    if "ranks:" in passage.tight.text:
        yield from _by_operation(passage.tight, file)
        yield from _by_rank(passage.spaced, file)
