"""Reads forkguard's own messages back into the conditions that they were worded from."""

from __future__ import annotations

import functools
import re
from typing import Iterator

from forkguard.catalogue import SHIM_PROBLEMS
from forkguard.diagnosis.logs.passage import Passage, squeezed
from forkguard.diagnosis.logs.sightings import Sighting, sight
from forkguard.diagnosis.logs.signs import rank_list
from forkguard.records.sites import Frame

# Each problem has a phrase of its own, so that thousands of waiting ranks cannot crowd it out.
PHRASES = ("forkguard[", "forkguard: ", *(f"({problem};" for problem in SHIM_PROBLEMS))

_HEADLINE_END = re.compile(
    rf"""\((?P<problem>{"|".join(SHIM_PROBLEMS)});\s*(?:
      (?:rank\s*(?P<rank>\d{{1,7}}),\s*)?[^\s,]{{0,255}},\s*pid\s*\d+\)
    | (?:at\sleast\s)?(?P<forks>[\d,]{{1,20}})\s(?:fork|restart)s?
      (?:\son\sranks?\s(?P<ranks>[\d,\s-]+))?
      [^)\n]{{0,30}}\)(?:,\s(?P<action>\w+))?)""",
    re.X,
)
_PLACE = r"(\S[^\n]{0,1000}?):(\d{1,9})\sin\s([\w<>.]+)"
AT = re.compile(rf"\s*at\s+{_PLACE}")
_CURE_PLACE = re.compile(rf"\s*{_PLACE}:\s")
_LABEL = re.compile(r"^\s*(?:(?:why|fix|for good|risky|no help)\s+)?")
_LONGEST_MESSAGE = 20_000  # with a stack that is not folded
_CURES = frozenset({"spawned", "skipped", "served"})
_IMPLIED_BY_VALUE = {"loader": "known-loader", "loaded_at": "known-load-line"}


def _headline_conditions(problem: str, headline: str) -> set[str]:
    lines = [line for line in SHIM_PROBLEMS[problem].lines if line.label == "headline"]
    shown = [line for line in lines if squeezed(headline).endswith(squeezed(line.text))]
    return set(max(shown, key=lambda line: len(line.text)).when.split()) if shown else set()


@functools.lru_cache(maxsize=1024)
def _read_advice(problem: str, text: str) -> tuple[tuple[str, ...], dict[str, str]]:
    for line in SHIM_PROBLEMS[problem].lines:
        pattern = re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>.{1,200}?)", re.escape(line.text))
        match = re.fullmatch(pattern, text)
        if match:
            return tuple(line.when.split()), match.groupdict()
    return (), {}


def _with_advice(seen: Sighting, body: str) -> Sighting:
    conditions, values = set(seen.conditions), {}
    for text in (text for text in body.split("\n") if 'File "' not in text):
        when, blanks = _read_advice(seen.detail, _LABEL.sub("", text).strip())
        conditions.update(when)
        values.update(blanks)
    conditions.update(implied for name, implied in _IMPLIED_BY_VALUE.items() if name in values)
    if conditions & _CURES:
        conditions.add("cured")
    return seen._replace(conditions=frozenset(conditions), values=tuple(values.items()))


def find(passage: Passage, file: str) -> Iterator[Sighting]:
    view = passage.spaced
    matches = list(_HEADLINE_END.finditer(view.text))
    ends = [match.start() for match in matches[1:]] + [len(view.text)]
    for match, end in zip(matches, ends):
        headline = view.text[max(0, match.start() - 1200) : match.start()].rpartition("\n")[2]
        body = view.text[match.end() : min(end, match.end() + _LONGEST_MESSAGE)].partition("\0")[0]
        place = _CURE_PLACE.match(headline) or AT.match(body)
        conditions = _headline_conditions(match["problem"], headline)
        if match["action"]:
            conditions.add(match["action"])
        seen = sight("own-summary" if match["forks"] else "own", view, match.start(), file)
        yield _with_advice(
            seen._replace(
                named=rank_list(match["rank"] or match["ranks"] or ""),
                detail=match["problem"],
                where=Frame(place[1], int(place[2]), place[3]) if place else None,
                conditions=frozenset(conditions),
                times=int((match["forks"] or "1").replace(",", "") or 1),
            ),
            body,
        )
