"""Runs the hooks of os.register_at_fork and register_after_fork as a fork would.

The `before` and `after_in_parent` hooks run in the rank, around the packing. The `after_in_child`
hooks run in the worker once it has the rank's state, so the server must not run its own.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import re
import sys
import traceback
from typing import Any, Callable, Iterator

from forkguard._job.workers import PACKAGES, ownership, raw_memory
from forkguard._job.workers.absent import Absent
from forkguard._job.workers.libraries import scope
from forkguard.errors import NotCarriedError

Hook = Callable[[], object]

_received: dict[str, list[Any]] = {}
_held: list[tuple[Any, int]] = []
_left_by_the_rank: dict[int, object] = {}


@functools.lru_cache(maxsize=None)
def _registered() -> dict[str, list[Hook]]:
    """Python has no way to ask for its lists of hooks, so find them by a member."""
    markers = {when: lambda: None for when in ("before", "after_in_parent", "after_in_child")}
    os.register_at_fork(**markers)

    lists = raw_memory.holders_of(list, *markers.values())
    found = {when: it for when, marker in markers.items() for it in lists if marker in it}
    for when, hooks in found.items():
        hooks.remove(markers[when])
    return found


def _module_of(hook: Any) -> object:
    function = getattr(hook, "__func__", getattr(hook, "func", hook))
    return getattr(function, "__module__", None)


def _of_the_job(when: str) -> list[Hook]:
    return [hook for hook in _registered()[when] if not scope.is_per_process(_module_of(hook))]


def silence() -> None:
    """In the server: leave only the hooks that look after the process itself."""
    for hooks in _registered().values():
        _left_by_the_rank.update({id(hook): hook for hook in hooks})
        hooks[:] = [hook for hook in hooks if scope.is_per_process(_module_of(hook))]


@contextlib.contextmanager
def own_silenced() -> Iterator[None]:
    """The job has not asked for the fork that makes the server, so its hooks must not count it.

    Those of libraries run, because they keep other threads out of the libraries' locks.
    """
    saved = [(hooks, hooks[:]) for hooks in _registered().values()]
    for hooks, _ in saved:
        hooks[:] = [hook for hook in hooks if not _is_own(hook)]
    try:
        yield
    finally:
        for hooks, before in saved:
            hooks[:] = before


def _is_own(hook: Hook) -> bool:
    name = str(_module_of(hook))
    return ownership.is_own(name, sys.modules.get(name))


def _call(hook: Hook) -> None:
    try:
        hook()
    except Exception as error:
        if isinstance(error, NotCarriedError) and _is_own(hook):
            raise
        print(f"Exception ignored in: {hook!r}", file=sys.stderr)  # As Python does.
        traceback.print_exc()


@contextlib.contextmanager
def in_the_rank() -> Iterator[None]:
    for hook in reversed(_of_the_job("before")):
        _call(hook)
    try:
        yield
    finally:
        for hook in _of_the_job("after_in_parent"):
            _call(hook)


def _registries() -> Iterator[tuple[str, Any]]:
    for package in PACKAGES:
        if util := sys.modules.get(f"{package}.util"):
            yield package, util._afterfork_registry


def _is_multiprocessings(function: object) -> bool:
    """Its queues and locks register again as they are rebuilt."""
    return str(_module_of(function)).partition(".")[0] in PACKAGES


def capture() -> tuple[dict[str, list[Hook]], list[tuple[str, object, object]]]:
    after_fork = [
        (package, owner, key[2])
        for package, registry in _registries()
        for key, owner in sorted(registry.items(), key=lambda entry: entry[0][0])
        if not _is_multiprocessings(key[2])
    ]
    return {when: _of_the_job(when) for when in _registered()}, after_fork


def times_held(lock: Any) -> int:
    """Another thread's hold on an RLock does not count: no hook could release it."""
    if isinstance(lock, _thread.LockType):
        return int(lock.locked())
    count = lock._is_owned() and re.search(r"count=(\d+)", _thread.RLock.__repr__(lock))
    return int(count[1]) if count else 0


def hold(lock: Any, times: int) -> None:
    """A `before` hook often takes a lock for an `after_in_child` hook to release."""
    _held.append((lock, times))


def receive(hooks: dict[str, list[Hook]], after_fork: list[tuple[str, Any, Any]]) -> None:
    _received.update(hooks)
    for _, registry in _registries():
        for key in [key for key in registry if not _is_multiprocessings(key[2])]:
            del registry[key]
    for package, owner, function in after_fork:  # multiprocessing calls these itself.
        sys.modules[f"{package}.util"].register_after_fork(owner, function)


def prepare_worker() -> None:
    """A library's `before` hook may take a native lock, which no copy shows. So it runs here too.

    Whatever else it does, the rank's state then replaces.
    """
    in_server = list(_left_by_the_rank.values())
    for hook in reversed(_received["before"]):
        if type(hook) is not Absent and hook in in_server:
            _call(hook)


def run_in_worker() -> None:
    silence()  # A library that was imported while unpacking has registered again.
    for when, registered in _registered().items():
        registered += _received[when]
    for lock, times in _held:
        for _ in range(times - times_held(lock)):
            lock.acquire(blocking=False)
    for hook in _received["after_in_child"]:
        _call(hook)
    # The thread that would have released the others is not here.
    for lock, _ in _held:
        for _ in range(times_held(lock)):
            lock.release()
