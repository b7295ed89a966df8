"""Stops a worker whose code catches NotCarriedError with every other error.

`except Exception: continue` is how a dataset skips a bad sample. Here it would skip them all.
"""

from __future__ import annotations

import sys
import types
from typing import Any

from forkguard.errors import NotCarriedError


class _Persistent(NotCarriedError):
    """It is raised again once a handler of the job's has dropped it without naming its class."""

    def __reduce__(self) -> tuple[Any, ...]:
        return NotCarriedError, self.args

    def __del__(self) -> None:
        catcher = self.__traceback__ and self.__traceback__.tb_frame
        if catcher and _is_running(catcher) and _is_careless(catcher):
            _raise_at_next_line(catcher, self.args)


_Persistent.__name__ = _Persistent.__qualname__ = NotCarriedError.__name__
_Persistent.__module__ = NotCarriedError.__module__

own_modules: set[str] = set()


def refusal(message: str) -> NotCarriedError:
    return _Persistent(message)


def _is_running(frame: types.FrameType) -> bool:
    inner: types.FrameType | None = sys._getframe()
    while inner and inner is not frame:
        inner = inner.f_back
    return inner is frame


def _is_careless(frame: types.FrameType) -> bool:
    is_named = not {"NotCarriedError", "ForkguardError"}.isdisjoint(frame.f_code.co_names)
    return frame.f_globals.get("__name__") in own_modules and not is_named


def _raise_at_next_line(frame: types.FrameType, arguments: tuple[object, ...]) -> None:
    def trace(_frame: object, _event: str, _argument: object) -> Any:
        raise _Persistent(*arguments)  # Python then stops tracing.

    frame.f_trace = trace
    sys.settrace(lambda *_: None)
