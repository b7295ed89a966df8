"""Stalls and merged stacks as JSON; schemas/stacks.schema.json describes them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from forkguard.diagnosis.stalls.model import Snapshot, Stack, Stall
from forkguard.render.layout import SCHEMA, dumps

if TYPE_CHECKING:
    from forkguard.diagnosis.calls.divergence import Comparison
    from forkguard.records.calls import Call


def _stack(stack: Stack) -> dict[str, Any]:
    processes = [{"host": host, "pid": pid} for host, pid in stack.processes]
    cause = stack.deadlock
    deadlock = cause and {"title": cause.headline, "evidence": cause.why, "fixes": cause.fixes}
    return {**stack._asdict(), "processes": processes, "deadlock": deadlock}


def stall_fields(stall: Stall) -> dict[str, Any]:
    return {
        "cleared": stall.outcome == "cleared",
        "outcome": stall.outcome,
        "began": stall.began,
        "waited": stall.waited,
        "waiting": [
            {"ranks": ranks, "call": call.name, "tensor": call.label, "where": call.where}
            for call, ranks, _ in stall.waiting
        ],
        "missing": [
            {"ranks": m.ranks, "state": m.state, "cause": m.cause, "where": m.where}
            for m in stall.missing
        ],
        "cycle": stall.cycle,
        "stacks": [_stack(stack) for stack in stall.stacks],
    }


def _call(call: Call) -> dict[str, Any]:
    fields = {"count": call.count, "type": call.type, "root": call.peer, "where": call.where}
    return {"call": call.name, **fields}


def divergence(comparison: Comparison) -> dict[str, Any]:
    calls = dict(comparison.rows)[comparison.number]
    sides = [{"ranks": r, **_call(call)} for r, call in zip(comparison.columns, calls) if call]
    return {"number": comparison.number, "sides": sides}


def render(snapshot: Snapshot) -> str:
    document = {**snapshot._asdict(), "stacks": [_stack(stack) for stack in snapshot.stacks]}
    return dumps({"schema": SCHEMA, **document})
