"""Runs the hooks of os.register_at_fork and register_after_fork as a fork would.

The `before` and `after_in_parent` hooks run in the rank, around the pickling. The `after_in_child`
hooks run in the worker once it has the rank's state, so the server's own fork must not run them.
"""

from __future__ import annotations

import _thread
import contextlib
import re
import sys
import traceback
from typing import Any, Callable, Iterator

from forkguard._job.workers.base import cpython, packages
from forkguard._job.workers.base.placeholder import Placeholder
from forkguard._job.workers.process import modules, per_process
from forkguard.errors import NotCarriedError

Hook = Callable[[], object]

_rank_hooks: dict[str, list[Any]] = {}  # In a worker.
_held_locks: list[tuple[Any, int]] = []  # In a worker: how often the rank held each lock.
_removed_in_server: dict[int, Hook] = {}


def _module_of(hook: Any) -> str:
    function = getattr(hook, "__func__", getattr(hook, "func", hook))
    return str(getattr(function, "__module__", None))


def _is_user_hook(hook: Hook) -> bool:
    return modules.is_user_module(name := _module_of(hook), sys.modules.get(name))


def _hooks_to_copy(when: str) -> list[Hook]:
    hooks = cpython.find_registries().fork_hooks[when]
    return [hook for hook in hooks if not per_process.includes(_module_of(hook))]


def remove_copied_hooks() -> None:
    """In the server: keep only the hooks of per-process modules, such as threading."""
    for hooks in cpython.find_registries().fork_hooks.values():
        _removed_in_server.update({id(hook): hook for hook in hooks})
        hooks[:] = [hook for hook in hooks if per_process.includes(_module_of(hook))]


@contextlib.contextmanager
def user_hooks_disabled() -> Iterator[None]:
    """For the fork that makes the server, which the job did not ask for.

    Libraries' hooks do run, because they keep other threads out of the libraries' locks.
    """
    saved = [(hooks, hooks[:]) for hooks in cpython.find_registries().fork_hooks.values()]
    for hooks, _ in saved:
        hooks[:] = [hook for hook in hooks if not _is_user_hook(hook)]
    try:
        yield
    finally:
        for hooks, before in saved:
            hooks[:] = before


def _call(hook: Hook) -> None:
    try:
        hook()
    except Exception as error:
        if isinstance(error, NotCarriedError) and _is_user_hook(hook):
            raise
        print(f"Exception ignored in: {hook!r}", file=sys.stderr)  # As Python does.
        traceback.print_exc()


@contextlib.contextmanager
def run_in_rank() -> Iterator[None]:
    for hook in reversed(_hooks_to_copy("before")):
        _call(hook)
    try:
        yield
    finally:
        for hook in _hooks_to_copy("after_in_parent"):
            _call(hook)


def _after_fork_entries() -> list[tuple[Any, tuple[int, int, Hook], object]]:
    """Leave out multiprocessing's queues and locks, which register again as they are unpickled."""
    return [
        (util, key, owner)
        for util in packages.multiprocessing_modules("util")
        for key, owner in sorted(util._afterfork_registry.items(), key=lambda entry: entry[0][0])
        if not packages.is_multiprocessing(_module_of(key[2]))
    ]


def capture() -> tuple[dict[str, list[Hook]], list[tuple[Any, object, Hook]]]:
    """Return the arguments for restore()."""
    hooks = {when: _hooks_to_copy(when) for when in cpython.find_registries().fork_hooks}
    return hooks, [(util, owner, key[2]) for util, key, owner in _after_fork_entries()]


def restore(hooks: dict[str, list[Hook]], after_fork: list[tuple[Any, object, Hook]]) -> None:
    _rank_hooks.update(hooks)
    for util, key, _ in _after_fork_entries():
        del util._afterfork_registry[key]
    for util, owner, function in after_fork:  # multiprocessing calls these itself.
        util.register_after_fork(owner, function)


def times_held(lock: Any) -> int:
    """Another thread's hold on an RLock does not count: no hook could release it."""
    if isinstance(lock, _thread.LockType):
        return int(lock.locked())
    count = lock._is_owned() and re.search(r"count=(\d+)", _thread.RLock.__repr__(lock))
    return int(count[1]) if count else 0


def hold_during_hooks(lock: Any, times: int) -> None:
    """A `before` hook often takes a lock that an `after_in_child` hook releases."""
    _held_locks.append((lock, times))


def run_before_hooks_in_worker() -> None:
    """A library's `before` hook may take a native lock, which cannot be copied, so repeat it here.

    The rank's state is applied afterwards, and overwrites the hook's other effects.
    """
    in_server = list(_removed_in_server.values())
    for hook in reversed(_rank_hooks["before"]):
        if type(hook) is not Placeholder and hook in in_server:
            _call(hook)


def run_child_hooks_in_worker() -> None:
    remove_copied_hooks()  # A library that was imported during unpickling has registered again.
    for when, registered in cpython.find_registries().fork_hooks.items():
        registered += _rank_hooks[when]
    for lock, times in _held_locks:
        for _ in range(times - times_held(lock)):
            lock.acquire(blocking=False)
    for hook in _rank_hooks["after_in_child"]:
        _call(hook)
    # A lock that is still held belongs to a thread of the rank, which does not exist here.
    for lock, _ in _held_locks:
        for _ in range(times_held(lock)):
            lock.release()
