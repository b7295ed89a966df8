"""Carries out in Python what the shim decides: raises UnsafeForkError, or spawns the child."""

from __future__ import annotations

import _posixsubprocess
import sys

from forkguard.errors import UnsafeForkError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SPAWN_INSTEAD = -1

_real_fork_exec: Any = None
_library: Any = None
_spawn: Any = None


def _reach_shim() -> bool:
    """False when it is out of reach: late in a shutdown, or in a Python without ctypes."""
    global _library, _spawn
    if _library is None:
        try:
            import ctypes

            from forkguard._job import spawn

            process = ctypes.PyDLL(None)
        except (ImportError, AttributeError):
            return False
        if hasattr(process, "forkguard_spawn"):
            _spawn, _library = spawn, process
    return _library is not None


def _refusal(site: int) -> UnsafeForkError:
    from forkguard._job import shim

    for event in shim.load().events(site):
        advice = event.assessment.advice
        place = f" at {event.where}" if event.where else ""
        cures = [f"Fix: {cure}." for cure in advice.fixes[:1]]
        sentences = [f"forkguard {advice.headline} ({event.problem}){place}.", *advice.why, *cures]
        return UnsafeForkError(" ".join(sentences), event)
    return UnsafeForkError("forkguard refused a dangerous fork")


def _on_audit_event(event: str, _arguments: object) -> None:
    # An audit hook reaches os.fork under any name, and adds no frame to the job's stack.
    if (event == "os.fork" or event == "os.forkpty") and _reach_shim():
        site = _library.forkguard_rehearse(event.encode())
        if site:
            raise _refusal(site)


def _fork_exec(*arguments: object) -> int:
    if not _reach_shim():
        return int(_real_fork_exec(*arguments))

    # The real function goes first. It checks the arguments, and only it knows whether it forks:
    # from 3.10 it usually does not. If the shim then stops its fork, we carry on from there.
    call = _spawn.name_arguments(arguments)
    try:
        if call:
            _library.forkguard_announce_exec(call["preexec_fn"] is not None)
        return int(_real_fork_exec(*arguments))
    except OSError:
        outcome = _library.forkguard_take_outcome()
        if not outcome:
            raise
    finally:
        _library.forkguard_take_outcome()
    if outcome == _SPAWN_INSTEAD:
        return int(_spawn.spawn(_library, call))
    raise _refusal(outcome)


def install() -> None:
    """Idempotent and never undone: while the shim is off or only logs, the hooks do nothing."""
    global _real_fork_exec
    if _real_fork_exec is not None:
        return
    _real_fork_exec = _posixsubprocess.fork_exec
    sys.addaudithook(_on_audit_event)
    _posixsubprocess.fork_exec = _fork_exec
    subprocess: Any = sys.modules.get("subprocess")
    if getattr(subprocess, "_fork_exec", None) is _real_fork_exec:  # Its own name, from 3.11.
        subprocess._fork_exec = _fork_exec
