"""Raises or spawns after the shim has stopped a fork. Called by csrc/hooks/python_hooks.c."""

from __future__ import annotations

from forkguard._job import shim, spawn
from forkguard._util.text import printable
from forkguard.errors import UnsafeForkError

_SPAWN_INSTEAD = -1
__tracebackhide__ = True  # pytest then ends a traceback at the line that forked.


def _refusal_error(site: int) -> UnsafeForkError:
    for event in shim.load().events(site):
        advice = event.assessment.advice
        place = f" at {event.where}" if event.where else ""
        fixes = [f"Fix: {fix}." for fix in advice.fixes[:1]]
        sentences = [f"forkguard {advice.headline} ({event.problem}){place}.", *advice.why, *fixes]
        return UnsafeForkError(printable(" ".join(sentences)), event)
    return UnsafeForkError("forkguard refused a dangerous fork")


def finish(outcome: int, parameters: str, arguments: tuple[object, ...]) -> int:
    """Return the pid of the spawned child, or raise for the site that was refused."""
    if outcome == _SPAWN_INSTEAD:
        return spawn.spawn(shim.load(), dict(zip(parameters.split(","), arguments)))
    raise _refusal_error(outcome)
