"""Says who is to blame for a divergence, and which mistake the evidence points to."""

from __future__ import annotations

from forkguard.diagnosis.calls.divergence import Divergence, RanksInCall, Table, operation
from forkguard.records.calls import Call

_BY_ASPECT = {"root": "different-root", "type": "different-type", "count": "different-count"}


def _is_of_a_step(call: Call) -> bool:
    """DDP reduces its gradients, and broadcasts its buffers, from C++: such a call has no line."""
    return not call.where and operation(call.name) in ("allreduce", "reducescatter", "broadcast")


def blamed_sides(found: Divergence, table: Table) -> tuple[RanksInCall, ...]:
    if found.aspect == "line":
        return found.sides[-1:]
    sides = found.minority
    if len(sides) == len(found.sides) == 2:
        lone = [side for side, other in (sides, sides[::-1]) if table.is_lone(side, other)]
        return tuple(lone) or sides
    return sides


def cause_of(side: RanksInCall, found: Divergence, table: Table) -> str:
    """Return a key of catalogue.stall.CAUSES."""
    others = next(each for each in found.sides if each is not side)
    if found.aspect != "line" and table.is_reordered(found):
        return "different-order"
    if table.is_lone(side, others):
        # A rank that has run out of batches also goes on to a line that the others have not seen.
        may_be_done = _is_of_a_step(others.call) and side.ranks != (0,)
        return "fewer-steps" if may_be_done else "lone-call"
    if _is_of_a_step(side.call) != _is_of_a_step(others.call):
        return "extra-step" if _is_of_a_step(side.call) else "no-gradients"
    return _BY_ASPECT.get(found.aspect, "different-collective")
