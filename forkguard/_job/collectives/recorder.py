"""Wraps a function so that the shim tracks each call to it (csrc/hooks/stall_api.c)."""

from __future__ import annotations

import ctypes
import functools
import zlib
from typing import Any, Callable, Mapping, NamedTuple, Sequence

COLLECTIVE, MESSAGE, START, SHUTDOWN = range(4)  # as in csrc/stalls/call_tracker.h
UNKNOWN_GROUP = 2  # as in csrc/stalls/groups.h

_NOTHING = object()
_shim = ctypes.PyDLL(None)
_enter, _leave = _shim.forkguard_enter, _shim.forkguard_leave


class Call(NamedTuple):
    name: bytes  # from pinned()
    kind: int = COLLECTIVE
    group: int = 0
    number: int = 0
    peer: int = -1
    label: bytes | None = None


@functools.lru_cache(maxsize=None)
def pinned(name: str) -> bytes:
    """Return bytes that are never freed: the shim keeps the pointer after Python shuts down."""
    encoded = name.encode()
    _shim.Py_IncRef(ctypes.py_object(encoded))
    return encoded


class Group:
    """A set of ranks, with an id that every member computes alike."""

    def __init__(self, name: object, ranks: Sequence[int], own_rank: int) -> None:
        self.id, self.calls = UNKNOWN_GROUP, 0
        if own_rank in ranks:
            self.id = zlib.crc32(repr((name, sorted(ranks))).encode()) >> 1 | 1
            _shim.forkguard_join_group(self.id, len(ranks), ranks.index(own_rank))

    def leave(self) -> None:
        _shim.forkguard_join_group(self.id, 0, 0)

    def next_call(self, name: bytes, kind: int = COLLECTIVE) -> Call:
        self.calls += 1
        return Call(name, kind, self.id, self.calls & 0x7FFFFFFF)


def set_rank(rank: int, world_size: int) -> None:
    if 0 <= rank < world_size and world_size > 1:
        _shim.forkguard_learn_rank(rank, world_size)


def always(call: Call) -> Callable[..., Call]:
    return lambda *_: call


def track(
    owner: object,
    name: str,
    describe: Callable[[tuple[Any, ...], Mapping[str, Any]], Call],
    on_result: Callable[[Call, Any], None] | None = None,
) -> None:
    """Wrap the owner's function, if it exists. `on_result` gets the result of each call."""
    function = getattr(owner, name, None)
    if function is None:
        return

    def wrapper(first: Any = _NOTHING, /, *rest: Any, **keywords: Any) -> Any:
        arguments = rest if first is _NOTHING else (first, *rest)
        try:
            call = describe(arguments, keywords)
            slot = _enter(*call)
        except Exception:  # Let the function raise its own error for bad arguments.
            return function(*arguments, **keywords)
        has_failed = True
        try:
            result = function(*arguments, **keywords)
            has_failed = False
        finally:
            _leave(slot, has_failed)
        if on_result:
            try:  # noqa: SIM105  # contextlib would double the cost of a call.
                on_result(call, result)
            except Exception:
                pass
        return result

    # pybind11 treats a Python method as an override, and would call it again from C++ forever,
    # unless the running frame has the method's name and the object as its first argument.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    wrapper.__dict__["autograph_info__"] = None  # Turns TensorFlow's AutoGraph off.
    setattr(owner, name, functools.wraps(function)(wrapper))
