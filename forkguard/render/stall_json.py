"""Stalls and merged stacks as JSON; schemas/stacks.schema.json describes them."""

from __future__ import annotations

from typing import Any

from forkguard.diagnosis.stalls.model import Missing, Snapshot, Stack, Stall, Waiting
from forkguard.render.layout import dumps

SCHEMA = 1


def _with_where(item: Stack | Waiting | Missing) -> dict[str, Any]:
    return {**item._asdict(), "where": item.where._asdict() if item.where else None}


def _stack(stack: Stack) -> dict[str, Any]:
    return {
        **_with_where(stack),
        "processes": [{"host": host, "pid": pid} for host, pid in stack.processes],
        "python_stack": [frame._asdict() for frame in stack.python_stack],
        "native_stack": [frame._asdict() for frame in stack.native_stack],
    }


def stall_fields(stall: Stall) -> dict[str, Any]:
    return {
        "source": stall.source,
        "cleared": stall.outcome == "cleared",
        "outcome": stall.outcome,
        "began": stall.began,
        "waited": stall.waited,
        "waiting": [_with_where(ranks) for ranks in stall.waiting],
        "missing": [_with_where(ranks) for ranks in stall.missing],
        "stacks": [_stack(stack) for stack in stall.stacks],
    }


def render(snapshot: Snapshot) -> str:
    document = {**snapshot._asdict(), "stacks": [_stack(stack) for stack in snapshot.stacks]}
    return dumps({"schema": SCHEMA, **document})
