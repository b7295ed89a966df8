"""How a module declares the messages that it wants found."""

from __future__ import annotations

import re
from typing import Callable, Iterator, NamedTuple, Sequence

from forkguard._util.ranks import MAX_WORLD_SIZE
from forkguard.diagnosis.logs.matches import Kind, Match, match_at
from forkguard.diagnosis.logs.reader.rank_text import RankText, without_spaces

# Parts for patterns: some text of the same rank, and the rank that a message names.
GAP = r"[^\0]{0,200}?"
RANK = r"(?P<ranks>\d{1,7})"

_NEAR_DISTANCE = 700
_MAX_SPAN = 1 << 17


class Signature(Kind):
    """A message that one pattern finds.

    Patterns are matched against text without white space, so the spaces in them are ignored. That
    joins numbers across lines, so a pattern that ends in one may need `keeps_spaces`.
    """

    def __init__(
        self,
        search: str,  # Literal phrases, split by "|". Give several: wrapping can cut any one.
        pattern: str = "",  # By default the phrases. Its groups go into the match.
        *,
        near: str = "",  # A pattern that the same rank must have written close by.
        is_clue: bool = False,  # It may be on every line, so little is read around it.
        keeps_spaces: bool = False,
        from_each_rank: str = "",  # the phrase of a line whose absence is evidence against a rank
        **traits: bool,
    ) -> None:
        super().__init__(**traits)
        self.phrases: Sequence[str] = search.split("|") if search else ()
        self.is_clue, self._keeps_spaces = is_clue, keeps_spaces
        self.from_each_rank = from_each_rank
        self._compact_phrases = without_spaces(search).split("|")
        self._pattern = pattern if keeps_spaces else without_spaces(pattern)
        self._near = without_spaces(near)

    def find(self, text: RankText) -> Iterator[Match]:
        if not any(phrase in text.compact.text for phrase in self._compact_phrases):
            return
        view = text.spaced if self._keeps_spaces else text.compact
        pattern = re.compile(self._pattern or "|".join(map(re.escape, self._compact_phrases)))
        unnamed = [n for n in range(1, pattern.groups + 1) if n not in pattern.groupindex.values()]
        for found in pattern.finditer(view.text):
            if self._near and not re.search(self._near, view.around(*found.span(), _NEAR_DISTANCE)):
                continue
            ranks, detail = (found.groupdict().get(name) or "" for name in ("ranks", "detail"))
            named = parse_ranks(ranks)
            if ranks and not named:  # No job has such a rank.
                continue
            match = match_at(self, view, found.start("ranks" if ranks else 0))
            if pattern.groups:
                fields = tuple(found[number] or "" for number in unnamed)
                match = match._replace(named_ranks=named, detail=detail, fields=fields)
            yield match


class Parser(NamedTuple):
    """For messages that need code to read, such as a traceback. It yields kinds of its own."""

    phrases: Sequence[str]
    find: Callable[[RankText], Iterator[Match]]
    is_clue: bool = False


def parse_ranks(text: str) -> tuple[int, ...]:
    """Read a list such as "0-3,7"."""
    spans = re.findall(r"(\d{1,7})(?:-(\d{1,7}))?", text)
    ranks: list[int] = []
    for first, last in sorted((int(first), int(last or first)) for first, last in spans):
        # A few bytes of a damaged log must not expand into megabytes.
        is_plausible = last - first < _MAX_SPAN and len(ranks) < _MAX_SPAN
        start = max(first, ranks[-1] + 1) if ranks else first
        ranks += range(start, min(last if is_plausible else first, MAX_WORLD_SIZE) + 1)
    return tuple(ranks)
