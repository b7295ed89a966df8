"""Compares the calls that ranks reported as they failed, as live logs of calls are compared."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from forkguard._util.text import ranks_phrase
from forkguard.diagnosis.calls.divergence import RanksInCall, Table
from forkguard.diagnosis.calls.wording import arguments, at
from forkguard.diagnosis.grouping import group_by
from forkguard.records.calls import Call

_MOST_SIDES = 3


class Difference(NamedTuple):
    ranks: set[int]  # the odd ones out; none unless most of the job agrees against them
    text: str


def _side_text(side: RanksInCall, aspect: str) -> str:
    call = side.call
    return (
        f"{ranks_phrase(side.ranks)} in {call.name}{arguments(call, None, aspect)}{at(call.where)}"
    )


def difference(calls: Mapping[int, Call], world_size: int) -> Difference | None:
    """`calls` has each rank's collective, with its group and its number in that group."""
    table = Table({})
    for call, ranks in group_by(calls, calls.__getitem__).items():
        table.add(call, ranks)
    for found in table.first_divergences().values():
        has_majority = 2 * len(found.sides[0].ranks) > world_size
        odd = {rank for side in found.sides[1:] for rank in side.ranks} if has_majority else set()
        sides = (_side_text(side, found.aspect) for side in found.sides[:_MOST_SIDES][::-1])
        return Difference(odd, "; ".join(sides))
    return None
