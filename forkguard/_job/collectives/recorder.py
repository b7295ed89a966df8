"""Wraps a function so that the shim records each call of it (csrc/hooks/stall_api.c)."""

from __future__ import annotations

import ctypes
import functools
import zlib
from typing import Any, Callable, Mapping, NamedTuple, Sequence

COLLECTIVE, MESSAGE, START, SHUTDOWN = range(4)  # as in csrc/stalls/call_tracker.h
UNKNOWN_GROUP = 2  # Blames nobody. A call with no group counts as the whole world's.

_NOTHING = object()
_shim = ctypes.PyDLL(None)
_enter, _leave = _shim.forkguard_enter, _shim.forkguard_leave


class Step(NamedTuple):
    name: bytes  # from lasting()
    kind: int = COLLECTIVE
    group: int = 0
    number: int = 0
    peer: int = -1
    label: bytes | None = None


@functools.lru_cache(maxsize=None)
def lasting(name: str) -> bytes:
    """The shim keeps a pointer to a step's name, even after Python has shut down."""
    encoded = name.encode()
    _shim.Py_IncRef(ctypes.py_object(encoded))
    return encoded


class Group:
    """A set of ranks, under an id that every member arrives at."""

    def __init__(self, name: object, ranks: Sequence[int], own_rank: int) -> None:
        self.id, self.calls = UNKNOWN_GROUP, 0
        if own_rank in ranks:
            self.id = zlib.crc32(repr((name, sorted(ranks))).encode()) >> 1 | 1
            _shim.forkguard_join_group(self.id, len(ranks), ranks.index(own_rank))

    def leave(self) -> None:
        _shim.forkguard_join_group(self.id, 0, 0)

    def next_step(self, name: bytes, kind: int = COLLECTIVE) -> Step:
        self.calls += 1
        return Step(name, kind, self.id, self.calls & 0x7FFFFFFF)


def learn_rank(rank: int, world_size: int) -> None:
    if 0 <= rank < world_size and world_size > 1:
        _shim.forkguard_learn_rank(rank, world_size)


def always(step: Step) -> Callable[..., Step]:
    return lambda *_: step


def record(
    owner: object,
    name: str,
    describe: Callable[[tuple[Any, ...], Mapping[str, Any]], Step],
    then: Callable[[Step, Any], None] | None = None,
) -> None:
    """Replace the owner's function, if it has it. `then` gets the result of each call."""
    function = getattr(owner, name, None)
    if function is None:
        return

    def call(first: Any = _NOTHING, /, *rest: Any, **keywords: Any) -> Any:
        arguments = rest if first is _NOTHING else (first, *rest)
        try:
            step = describe(arguments, keywords)
            lane = _enter(*step)
        except Exception:  # Let the function itself say what is wrong with its arguments.
            return function(*arguments, **keywords)
        has_failed = True
        try:
            result = function(*arguments, **keywords)
            has_failed = False
        finally:
            _leave(lane, has_failed)
        if then:
            try:  # noqa: SIM105  # contextlib would double the cost of a call.
                then(step, result)
            except Exception:
                pass
        return result

    # pybind11 takes a Python method for an override, and would call it again from C++ for ever,
    # unless the running frame has the method's name and the object as its first argument.
    call.__code__ = call.__code__.replace(co_name=name)
    call.__dict__["autograph_info__"] = None  # Keeps TensorFlow from rewriting it.
    setattr(owner, name, functools.wraps(function)(call))
