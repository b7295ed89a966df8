"""Turns the shim's refusal of a fork into UnsafeForkError."""

from __future__ import annotations

import _posixsubprocess
import sys

from forkguard.errors import UnsafeForkError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_real_fork_exec: Any = None
_process: Any = None


def ask_shim(function: str, *arguments: object) -> int:
    """Call one of the shim's functions; 0 if it is out of reach, as late in a shutdown."""
    global _process
    try:
        if _process is None:
            import ctypes

            _process = ctypes.PyDLL(None)
        call = getattr(_process, function)
    except (ImportError, AttributeError):
        return 0
    return int(call(*arguments))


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
    if event == "os.fork" or event == "os.forkpty":
        site = ask_shim("forkguard_rehearse", event.encode())
        if site:
            raise _refusal(site)


def _fork_exec(*arguments: object) -> int:
    # Only the real call knows whether it forks: from 3.10 it usually does not.
    try:
        return int(_real_fork_exec(*arguments))
    except OSError:
        site = ask_shim("forkguard_take_outcome")
        if not site:
            raise
    raise _refusal(site)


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
