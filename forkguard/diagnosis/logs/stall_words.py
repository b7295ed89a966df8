"""Reads the lines about a stall that forkguard prints for people."""

from __future__ import annotations

import re
from typing import Iterator

from forkguard.diagnosis.logs.own_messages import AT
from forkguard.diagnosis.logs.passage import Passage
from forkguard.diagnosis.logs.sightings import Sighting, sight
from forkguard.diagnosis.logs.signs import rank_list
from forkguard.records.sites import Frame

# A watchdog's, in csrc/stalls/.
_OF_A_RANK = {
    "rank-waits": r"has\swaited\s(?P<waited>\d{1,9})\ss\sfor\sother\sranks\sin\s(?P<call>[\w.]+)",
    "rank-absent": r":\sthis\srank\sis\s(?P<activity>[a-z]+)",
    "rank-resumed": r"this\srank\shas\smoved\son",
    "rank-cleared": r"the\sstall\shas\scleared:",
    "rank-ended": r"ending\sthe\sjob,\sas\s--kill-on-stall",
}
_IDENTITY = r"(?:\s\(stall;\s(?:rank\s\d+,\s)?(?P<host>[^\s,]{0,255}),\spid\s(?P<pid>\d{1,9})\))?"
KINDS_OF_A_RANK = tuple(_OF_A_RANK)

# Those of `forkguard run`, from outside the launcher.
_FINDING = re.compile(
    r"""(?P<severity>error|warning):\s(?P<title>[^\n\0]{1,400}?)\s\(stall
    (?:;\sranks?\s(?P<ranks>\d[\d,\s-]{0,400})(?:and\s[\d,]+\smore)?)?
    (?:;\s(?P<times>\d[\d,]{0,12})\stimes)?\)""",
    re.X,
)
_SUMMARY = re.compile(r"\d\sfindings?\sin\sthe\s[\d,]+\sprocess")
_ADVICE = re.compile(r"  (why {6}|fix {6}|no help  | {9})(\S.*)")
_LONGEST_MESSAGE = 4000


def _place(body: str) -> Frame | None:
    place = AT.match(body)
    return Frame(place[1], int(place[2]), place[3]) if place else None


def _advice(body: str) -> Iterator[tuple[str, str]]:
    label = ""
    for text in body.split("\n")[1:]:
        line = _ADVICE.search(text)
        if line:
            label = line[1].strip() or label
            yield label, line[2]
        elif not AT.match(text):
            return


def find(passage: Passage, file: str) -> Iterator[Sighting]:
    view = passage.spaced

    def body(match: re.Match[str]) -> str:
        return view.text[match.end() : match.end() + _LONGEST_MESSAGE].partition("\0")[0]

    for kind, pattern in _OF_A_RANK.items():
        for match in re.finditer(pattern + _IDENTITY, view.text):
            values = tuple((name, value) for name, value in match.groupdict().items() if value)
            yield sight(kind, view, match.start(), file)._replace(
                detail=dict(values).get("call") or dict(values).get("activity", ""),
                where=_place(body(match)),
                values=values,
            )
    for match in _SUMMARY.finditer(view.text):
        yield sight("run-summary", view, match.start(), file)
    for match in _FINDING.finditer(view.text):
        was_ended = "(--kill-on-stall)" in " ".join(text for _, text in _advice(body(match)))
        outcome = "outlived" if match["severity"] == "warning" else "ended" if was_ended else "open"
        seen = sight("run-stall", view, match.start(), file)
        yield seen._replace(
            named=rank_list(match["ranks"] or ""),
            detail=f"{seen.quote.line}",  # Its advice may differ each time, so none is folded.
            where=_place(body(match)),
            conditions=frozenset({outcome}),
            values=(("title", match["title"]), *_advice(body(match))),
            times=int((match["times"] or "1").replace(",", "")),
        )
