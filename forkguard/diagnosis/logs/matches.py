"""What was seen in the logs, with repeats folded so that memory stays bounded."""

from __future__ import annotations

from typing import Iterable, NamedTuple

from forkguard.diagnosis.logs.passage import View
from forkguard.records.sites import Frame

_MOST_OF_A_KIND = 8192
_CLOSING_LINES = 3


class Quote(NamedTuple):
    file: str
    line: int
    text: str


class Sighting(NamedTuple):
    kind: str
    quote: Quote
    rank: int | None  # that wrote it
    is_rank_global: bool
    named: tuple[int, ...] = ()  # the ranks that it speaks of
    detail: str = ""
    where: Frame | None = None
    conditions: frozenset[str] = frozenset()
    values: tuple[tuple[str, str], ...] = ()
    times: int = 1
    last_line: int = 0


def sight(kind: str, view: View, position: int, file: str) -> Sighting:
    line = view.line_at(position)
    quote = Quote(file, line.number, view.quote_at(position))
    return Sighting(kind, quote, line.rank, line.is_rank_global, last_line=line.number)


class Sightings:
    def __init__(self) -> None:
        self._by_kind: dict[str, dict[object, Sighting]] = {}
        self.last_lines: dict[str, int] = {}  # by file
        self.has_dropped = False

    def add(self, found: Iterable[Sighting], read_before: int) -> None:
        for new in found:
            known = self._by_kind.setdefault(new.kind, {})
            key = (new.quote.file, new.rank, new.named, new.detail, new.where, new.conditions)
            old = known.get(key)
            if old is None:
                if len(known) >= _MOST_OF_A_KIND:
                    known.popitem()  # The newest gives way, so that the log's end is kept.
                    self.has_dropped = True
                known[key] = new
            elif new.last_line > read_before:
                last_line = max(old.last_line, new.last_line)
                known[key] = old._replace(times=old.times + new.times, last_line=last_line)

    def of(self, *kinds: str) -> list[Sighting]:
        return [seen for kind in kinds for seen in self._by_kind.get(kind, {}).values()]

    def has(self, *kinds: str) -> bool:
        return any(kind in self._by_kind for kind in kinds)

    def is_near_the_end(self, event: Sighting) -> bool:
        return self.last_lines[event.quote.file] - event.last_line <= _CLOSING_LINES

    def after(self, event: Sighting, *kinds: str) -> list[Sighting]:
        """Lines of different files have no order, so only the event's own file counts."""
        return [
            seen
            for seen in self.of(*kinds)
            if seen.last_line > event.last_line and seen.quote.file == event.quote.file
        ]
