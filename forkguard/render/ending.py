"""What ended a job, as `explain`, `report` and `run` all show it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterator, Sequence

from forkguard._util.text import ranks_phrase
from forkguard.render.layout import advice_lines, labelled, place_text

if TYPE_CHECKING:
    from forkguard.diagnosis.endings.model import Ending

HEADING = "What ended the job:"


def lines(ending: Ending, quotes: Sequence[str] = ()) -> Iterator[str]:
    """For an ending that is no finding. `explain` reads this layout: see logs/own/messages.py."""
    ranks = f"; {ranks_phrase(ending.ranks)}" if ending.ranks else ""
    yield f"cause: {ending.summary} ({ending.kind}{ranks})"
    yield from labelled("at", [place_text(ending.where, ending.source)] if ending.where else [])
    yield from labelled("log", quotes)
    yield from advice_lines(ending.advice)
    yield from labelled("next", [ending.next_step] if ending.next_step else [])


def fields(ending: Ending) -> dict[str, Any]:
    return {
        "kind": ending.kind,
        "problem": ending.problem,
        "summary": ending.summary,
        "ranks": ending.ranks,
        "witnesses": ending.witnesses,
        "where": ending.where,
        "quote": next(iter(ending.quotes), None),
        "evidence": ending.advice.why,
        "fixes": ending.advice.all_fixes,
        "no_help": ending.advice.no_help,
        "next": ending.next_step or None,
    }
