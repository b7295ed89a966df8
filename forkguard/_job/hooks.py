"""Finishes a call whose fork the shim has stopped. csrc/hooks/python_hooks.c calls this."""

from __future__ import annotations

from forkguard._job import shim, spawn
from forkguard._util.text import printable
from forkguard.errors import UnsafeForkError

_SPAWN_INSTEAD = -1
__tracebackhide__ = True  # pytest then ends a traceback at the line that forked.


def _refusal(site: int) -> UnsafeForkError:
    for event in shim.load().events(site):
        advice = event.assessment.advice
        place = f" at {event.where}" if event.where else ""
        cures = [f"Fix: {cure}." for cure in advice.fixes[:1]]
        sentences = [f"forkguard {advice.headline} ({event.problem}){place}.", *advice.why, *cures]
        return UnsafeForkError(printable(" ".join(sentences)), event)
    return UnsafeForkError("forkguard refused a dangerous fork")


def finish(outcome: int, arguments: tuple[object, ...]) -> int:
    """Return the pid of the spawned child, or raise for the site that was refused."""
    if outcome == _SPAWN_INSTEAD:
        return spawn.spawn(shim.load(), arguments)
    raise _refusal(outcome)
