"""Stalls and merged stacks as JSON; schemas/stacks.schema.json describes them."""

from __future__ import annotations

from typing import Any

from forkguard.diagnosis.stalls.model import Snapshot, Stack, Stall
from forkguard.render.layout import SCHEMA, dumps


def _stack(stack: Stack) -> dict[str, Any]:
    processes = [{"host": host, "pid": pid} for host, pid in stack.processes]
    cause = stack.deadlock
    deadlock = cause and {"title": cause.headline, "evidence": cause.why, "fixes": cause.fixes}
    return {**stack._asdict(), "processes": processes, "deadlock": deadlock}


def stall_fields(stall: Stall) -> dict[str, Any]:
    return {
        "source": stall.source,
        "cleared": stall.outcome == "cleared",
        "outcome": stall.outcome,
        "began": stall.began,
        "waited": stall.waited,
        "waiting": [
            {"ranks": ranks, "call": call.name, "tensor": call.label, "where": call.where}
            for call, ranks in stall.waiting
        ],
        "missing": [
            {"ranks": m.ranks, "state": m.state, "cause": m.cause, "where": m.where}
            for m in stall.missing
        ],
        "stacks": [_stack(stack) for stack in stall.stacks],
    }


def render(snapshot: Snapshot) -> str:
    document = {**snapshot._asdict(), "stacks": [_stack(stack) for stack in snapshot.stacks]}
    return dumps({"schema": SCHEMA, **document})
