"""Wraps a function so that the shim logs each call to it (csrc/hooks/call_api.c)."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import zlib
from typing import Any, Callable, Mapping, NamedTuple, Sequence, Tuple

COLLECTIVE, START, SHUTDOWN, SEND, RECEIVE = range(5)  # as in csrc/stalls/calls/log.h
UNKNOWN_GROUP = 2  # as in csrc/stalls/calls/groups.h

_NOTHING = object()
shim = ctypes.PyDLL(None)

# It returns a Call, or a plain tuple of all its fields, which is quicker to make.
Describer = Callable[[Sequence[Any], Mapping[str, Any]], Tuple[Any, ...]]


def _built_in(index: int) -> Any:
    method = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("forkguard_call_method", shim))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    return signature(("PyCFunction_NewEx", shim))(method(index), None, None)


_enter, _wait, _leave = map(_built_in, range(3))


class Call(NamedTuple):
    name: bytes  # from pinned(), like the type
    kind: int = COLLECTIVE
    group: int = 0
    number: int = 0
    peer: int = -1  # or the root
    tag: int = -1
    type: bytes | None = None  # None unless every rank must pass this type and count
    count: int = 0  # type: ignore[assignment]
    label: bytes | None = None


@functools.lru_cache(maxsize=None)
def pinned(name: str) -> bytes:
    """Return bytes that are never freed: the shim keeps the pointer after Python shuts down."""
    encoded = name.encode()
    shim.Py_IncRef(ctypes.py_object(encoded))
    return encoded


class Group:
    """A set of ranks, with an id that every member computes alike from the key."""

    def __init__(
        self, key: str, ranks: Sequence[int], own_rank: int, name: str = "", backend: str = ""
    ) -> None:
        self.id, self.calls = UNKNOWN_GROUP, 0
        if own_rank in ranks:
            self.id = zlib.crc32(repr((key, backend, sorted(ranks))).encode()) >> 1 | 1
            texts = name.encode(), backend.encode() or None, key.encode()
            shim.forkguard_join_group(self.id, len(ranks), ranks.index(own_rank), *texts)

    def leave(self) -> None:
        shim.forkguard_leave_group(self.id)

    def next_number(self) -> int:
        self.calls += 1
        return self.calls


def set_rank(framework: str, rank: int, world_size: int) -> None:
    shim.forkguard_set_framework(pinned(framework))
    if 0 <= rank < world_size and world_size > 1:
        shim.forkguard_learn_rank(rank, world_size)


def always(call: Call) -> Describer:
    return lambda *_: call


def _wrap(
    owner: object,
    name: str,
    describe: Describer | None,
    after: Callable[[], None] | None = None,
    returns_work: bool = False,
) -> Callable[..., Any] | None:
    """Without `describe`, the function waits for its first argument."""
    function = getattr(owner, name, None)
    if function is None:
        return None

    def wrapper(first: Any = _NOTHING, /, *rest: Any, **keywords: Any) -> Any:
        arguments = rest if first is _NOTHING else (first, *rest)
        try:
            slot = _enter(*describe(arguments, keywords)) if describe else _wait(first)
        except Exception:  # Let the function raise its own error for bad arguments.
            slot = 0
        try:
            result = function(*arguments, **keywords)
        except BaseException:
            _leave(slot, True, None)
            raise
        if after:
            with contextlib.suppress(Exception):
                after()
        _leave(slot, False, result if returns_work else None)
        return result

    # pybind11 treats a Python method as an override, and would call it again from C++ forever,
    # unless the running frame has the method's name and the object as its first argument.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    wrapper.__dict__["autograph_info__"] = None  # Turns TensorFlow's AutoGraph off.
    setattr(owner, name, functools.wraps(function)(wrapper))
    return wrapper


# Each of these wraps the owner's function if it exists, and returns the wrapper.


def track(
    owner: object, name: str, describe: Describer, after: Callable[[], None] | None = None
) -> Callable[..., Any] | None:
    """For a call that has finished when it returns."""
    return _wrap(owner, name, describe, after)


def track_launch(owner: object, name: str, describe: Describer) -> Callable[..., Any] | None:
    """For a call that returns an object to wait on, or None if there is no need to."""
    return _wrap(owner, name, describe, returns_work=True)


def track_wait(owner: object, name: str) -> Callable[..., Any] | None:
    """For that object's method."""
    return _wrap(owner, name, None)
