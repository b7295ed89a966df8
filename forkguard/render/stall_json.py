"""Stalls and merged stacks as JSON; schemas/stacks.schema.json describes them."""

from __future__ import annotations

from typing import Any

from forkguard.diagnosis.stalls.model import Snapshot, Stack, Stall
from forkguard.records.sites import Frame
from forkguard.render.layout import dumps

SCHEMA = 1


def _where(where: Frame | None) -> dict[str, Any] | None:
    return where._asdict() if where else None


def _stack(stack: Stack) -> dict[str, Any]:
    return {
        **stack._asdict(),
        "processes": [{"host": host, "pid": pid} for host, pid in stack.processes],
        "where": _where(stack.where),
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
        "waiting": [
            {"ranks": ranks, "call": call.name, "tensor": call.label, "where": _where(call.where)}
            for call, ranks in stall.waiting
        ],
        "missing": [
            {"ranks": m.ranks, "state": m.state, "cause": m.cause, "where": _where(m.where)}
            for m in stall.missing
        ],
        "stacks": [_stack(stack) for stack in stall.stacks],
    }


def render(snapshot: Snapshot) -> str:
    document = {**snapshot._asdict(), "stacks": [_stack(stack) for stack in snapshot.stacks]}
    return dumps({"schema": SCHEMA, **document})
