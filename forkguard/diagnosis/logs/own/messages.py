"""Parses forkguard's messages. Their sentences may change, so only this layout is relied on:

forkguard[3]: HEADLINE (PROBLEM; rank 3, HOST, pid 41), OUTCOME     from a rank
forkguard: SEVERITY: TITLE (PROBLEM; 2 forks on ranks 0-3), OUTCOME  from `forkguard run`
forkguard: cause: SUMMARY (KIND; rank 3)                             the same, after a failure
forkguard[3]:   LABEL    TEXT                                        under any of them
"""

from __future__ import annotations

import re
from typing import Iterator, NamedTuple

from forkguard._util.masking.logs import masked
from forkguard.catalogue import PROBLEMS, SHIM_PROBLEMS, Advice
from forkguard.diagnosis.logs.matches import Kind, Match, match_at
from forkguard.diagnosis.logs.reader.rank_text import RankText
from forkguard.diagnosis.logs.signatures import Parser, parse_ranks
from forkguard.records.sites import Frame

# The conditions of each are its outcome words and its severity.
FORK_MESSAGE, FORK_SUMMARY = Kind(), Kind()  # of a fork or a restart. The detail is the problem.
RANK_STALL = Kind()  # A rank's part in a stall. The detail is its host and its pid.
RANK_HINT = Kind()  # An untagged line with a place: where a rank is that makes no calls.
RANK_OTHER = Kind()  # any other untagged line of a rank's
RUN_STALL = Kind()
RUN_ENDING = Kind(is_final=True)  # The detail is its kind.

_TAG = re.compile(
    rf"""\((?P<problem>{"|".join(PROBLEMS)})
    (?: ;\s*(?:rank\s*(?P<rank>\d{{1,7}}),\s*)?
      (?P<host>[^\s,]{{0,255}}),\s*pid\s*(?P<pid>\d{{1,9}})
      | (?P<facts>;[^()]{{0,2000}})? )
    \) (?P<words>(?:,\s[a-z-]+)*)""",
    re.X,
)
# In the logs of 0.1.0, a rank's message has no outcome, but its headline starts with one.
_OUTCOMES_IN_FORMAT_1 = {"refused": {"refused"}, "stopping": {"aborted"}}
_CAUSE = re.compile(r"\s*cause:\s(.{1,500})\s\(([a-z-]{1,40})(?:;\sranks?\s([\d,\s-]*)[^()]*)?\)")
_RANKS = re.compile(r"ranks?\s(\d[\d,\s-]*)")
_COUNT = re.compile(r"(\d[\d,]{0,19})\s(?:fork|restart|time)")
_SEVERITY = re.compile(r"\s*(error|warning):\s")
_PLACE = re.compile(r"\s*(\S.{0,1000}?):(\d{1,9})\sin\s([\w<>.]+)(:\s)?")
_LABELLED = re.compile(
    r"(?: *(?P<label>at|child|why|fix|for good|risky|no help|next|records) +"
    r"|(?P<more> {10})| {2}) *(.*)"
)


class _Message(NamedTuple):
    position: int
    headline: str
    lines: dict[str, list[str]]  # by label


def _messages(text: str) -> Iterator[_Message]:
    message, label = None, ""
    for line in re.finditer(r".+", text):
        labelled = None if _TAG.search(line[0]) else _LABELLED.match(line[0])
        if message and labelled:
            label = label if labelled["more"] else labelled["label"] or ""
            # The stacks of a stall have `at` lines too, after one that has no label.
            if label != "at" or not message.lines:
                message.lines.setdefault(label, []).append(labelled[3].strip())
        elif not labelled:
            yield from [message] if message else []
            message, label = (None if line[0] == "\0" else _Message(line.start(), line[0], {})), ""
    yield from [message] if message else []


def _advice(headline: str, lines: dict[str, list[str]]) -> Advice:
    why, fix, for_good, risky, no_help = (
        tuple(map(masked, lines.get(label, ())))
        for label in ("why", "fix", "for good", "risky", "no help")
    )
    return Advice(masked(headline.strip()), why, fix + for_good, risky, no_help)


def _find(text: RankText) -> Iterator[Match]:
    for position, headline, lines in _messages(text.spaced.text):
        tag, severity = _TAG.search(headline), _SEVERITY.match(headline)
        # The message of a cure is one line, which starts with the place.
        start = _PLACE.match(headline, 0, tag.start()) if tag and tag["pid"] else None
        cure = start if start and start[4] else None
        place = cure or _PLACE.match(lines.get("at", [""])[0])
        match = match_at(RANK_HINT if "at" in lines else RANK_OTHER, text.spaced, position)
        match = match._replace(where=Frame(place[1], int(place[2]), place[3]) if place else None)
        if cause := _CAUSE.match(headline):
            ranks_blamed, advice = parse_ranks(cause[3] or ""), _advice(cause[1], lines)
            yield match._replace(
                kind=RUN_ENDING, named_ranks=ranks_blamed, detail=cause[2], advice=advice
            )
            continue
        if not tag or not (tag["pid"] or severity):
            yield match
            continue
        words = {*re.findall(r"[a-z-]+", tag["words"]), *["cured"] * bool(cure)}
        words = words or _OUTCOMES_IN_FORMAT_1.get(headline.strip().partition(" ")[0], set())
        ranks, count = _RANKS.search(tag["facts"] or ""), _COUNT.search(tag["facts"] or "")
        title_start = cure or severity
        if tag["problem"] != "stall":
            kind, detail = FORK_MESSAGE if tag["pid"] else FORK_SUMMARY, tag["problem"]
        elif tag["pid"]:
            kind, detail = RANK_STALL, f"{tag['host']} {tag['pid']}"
            if lines.keys() & {"next", "records"} and not words:
                words.add("waiting")  # Only the rank whose wait hit the limit prints those.
        else:
            kind, detail = RUN_STALL, str(match.last_line)  # Each may differ, so none is merged.
        yield match._replace(
            kind=kind,
            named_ranks=parse_ranks(tag["rank"] or (ranks[1] if ranks else "")),
            detail=detail,
            conditions=frozenset(words | {severity[1]} if severity else words),
            advice=_advice(headline[title_start.end() if title_start else 0 : tag.start()], lines),
            times=int(count[1].replace(",", "")) if count else 1,
        )


# Each problem has its own phrase, so that thousands of waiting ranks cannot use up its budget.
PARSER = Parser(("forkguard[", "forkguard: ", *(f"({name};" for name in SHIM_PROBLEMS)), _find)
