"""The messages that were found in the logs. Repeats are merged, so that memory stays bounded."""

from __future__ import annotations

from typing import Callable, Iterable, NamedTuple, Sequence

from forkguard.catalogue import Advice
from forkguard.diagnosis.logs.reader.quotes import Quote
from forkguard.diagnosis.logs.reader.rank_text import View
from forkguard.records.sites import Frame

_MAX_PER_KIND = 8192


class Kind:
    """A kind of message. Each is a constant in the module that finds it."""

    def __init__(
        self,
        *,
        is_witness: bool = False,
        is_final: bool = False,
        names_writer: bool = False,
        ends_launch: bool = False,
    ) -> None:
        self.ends_launch = ends_launch  # No rank prints after it, so later steps are a new attempt.
        self.is_witness = is_witness  # Its writer only waited for another rank, or lost one.
        self.is_final = is_final  # No process survives it, so later output is no sign of life.
        self.names_writer = names_writer  # Without a label, the rank in its text is the writer's.


class Match(NamedTuple):
    kind: Kind
    quote: Quote  # of its first occurrence
    last_line: int  # of its last occurrence
    rank: int | None = None  # that wrote it
    is_rank_global: bool = False
    named_ranks: tuple[int, ...] = ()  # that the message is about
    detail: str = ""
    where: Frame | None = None
    conditions: frozenset[str] = frozenset()
    advice: Advice | None = None  # as printed, in a message of forkguard's
    times: int = 1
    fields: tuple[str, ...] = ()  # a signature's unnamed groups


def match_at(kind: Kind, view: View, position: int) -> Match:
    line = view.line_at(position)
    return Match(kind, view.quote_at(position), line.number, line.rank, line.is_rank_global)


def total(matches: Iterable[Match]) -> int:
    return sum(match.times for match in matches)


def first_place(matches: Iterable[Match]) -> Frame | None:
    return next((match.where for match in matches if match.where), None)


def conditions_of(matches: Iterable[Match]) -> frozenset[str]:
    return frozenset(name for match in matches for name in match.conditions)


def ranks_named(matches: Iterable[Match]) -> set[int]:
    return {rank for match in matches for rank in match.named_ranks}


def first_lines(matches: Iterable[Match]) -> dict[str, int]:
    """By file, since the lines of different files have no order."""
    return {m.quote.file: m.quote.line for m in sorted(matches, key=lambda m: -m.quote.line)}


def last_lines(matches: Iterable[Match]) -> dict[str, int]:
    return {m.quote.file: m.last_line for m in sorted(matches, key=lambda m: m.last_line)}


def from_same_rank(matches: Sequence[Match], others: Sequence[Match]) -> list[Match]:
    """Return those of `matches` that a writer of `others` wrote, or may have written."""
    writers = {other.rank for other in others}
    return [match for match in matches if match.rank in writers or None in writers]


class Matches:
    def __init__(self, most_per_kind: float = _MAX_PER_KIND) -> None:
        self._most_per_kind = most_per_kind
        self._by_kind: dict[Kind, dict[object, Match]] = {}
        self.last_lines: dict[str, int] = {}  # by file
        self.has_dropped = False

    def add(self, found: Iterable[Match], repeats_up_to: int) -> None:
        for new in found:
            known = self._by_kind.setdefault(new.kind, {})
            content = new.named_ranks, new.detail, new.fields, new.where, new.conditions
            key = (new.quote.file, new.rank, content)
            old = known.get(key)
            if old is None:
                if len(known) >= self._most_per_kind:
                    known.popitem()  # Replace the newest, so that the log's last match is kept.
                    self.has_dropped = True
                known[key] = new
            elif new.last_line > repeats_up_to:
                last_line = max(old.last_line, new.last_line)
                known[key] = old._replace(times=old.times + new.times, last_line=last_line)

    def of(self, *kinds: Kind) -> list[Match]:
        return [match for kind in kinds for match in self._by_kind.get(kind, {}).values()]

    def has(self, *kinds: Kind) -> bool:
        return any(kind in self._by_kind for kind in kinds)

    def where(self, has_trait: Callable[[Kind], bool]) -> list[Match]:
        return self.of(*filter(has_trait, self._by_kind))

    def after(self, event: Match, *kinds: Kind) -> list[Match]:
        """Lines of different files have no order, so only the event's own file counts."""
        return [
            match
            for match in self.of(*kinds)
            if match.last_line > event.last_line and match.quote.file == event.quote.file
        ]
