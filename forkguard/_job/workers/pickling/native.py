"""Reducers for the standard library's native classes that pickle refuses, or copies in part."""

from __future__ import annotations

import _csv
import _thread
import contextlib
import contextvars
import ctypes
import functools
import gc
import itertools
import marshal
import operator
import struct
import types
import typing
import weakref
from typing import Any

from forkguard._job.workers.base import cpython, introspection
from forkguard._job.workers.base.packages import is_multiprocessing
from forkguard._job.workers.pickling import files
from forkguard._job.workers.pickling.reduction import (
    CannotCopy,
    Reducer,
    Reduction,
    defer,
    with_state,
)
from forkguard._job.workers.process import fork_hooks, semaphores


def _fill_cell(cell: Any, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


def _reduce_cell(cell: Any) -> Reduction:
    try:
        return with_state(types.CellType, (), _fill_cell, (cell.cell_contents,))
    except ValueError:  # It is empty.
        return types.CellType, ()


def _new_weak_reference(target: object) -> object:
    return weakref.ref(set() if target is None else target)  # The set dies at once.


def _reduce_dict_view(view: Any) -> Reduction:
    method = type(view).__name__.partition("_")[2]
    return operator.methodcaller(method), (gc.get_referents(view)[0],)


def read_thread_local(local: Any) -> tuple[tuple[str, object], ...]:
    return tuple(introspection.thread_local_dict(local).items())


def write_thread_local(local: Any, attributes: tuple[tuple[str, object], ...]) -> None:
    introspection.thread_local_dict(local).clear()
    introspection.thread_local_dict(local).update(attributes)


def _reduce_thread_local(local: Any) -> Reduction:
    state = read_thread_local(local)
    return with_state(_thread._local.__new__, (type(local),), write_thread_local, state)


def _reduce_lock(lock: Any) -> Reduction:
    create = _thread.allocate_lock if type(lock) is _thread.LockType else _thread.RLock
    return with_state(create, (), fork_hooks.hold_during_hooks, fork_hooks.times_held(lock) or None)


def read_context_variable(variable: Any) -> tuple[object, ...]:
    """Return () if it is not set."""
    if variable not in contextvars.copy_context():
        return ()
    # A capsule is native state, such as NumPy's errstate, which native_settings.py copies.
    return () if type(variable.get()).__name__ == "PyCapsule" else (variable.get(),)


def write_context_variable(variable: Any, value: tuple[object, ...]) -> None:
    if value:
        variable.set(*value)


def _reduce_context_variable(variable: Any) -> Reduction:
    create: Any = contextvars.ContextVar
    with contextlib.suppress(LookupError):  # It has no default.
        create = functools.partial(create, default=contextvars.Context().run(variable.get))
    state = read_context_variable(variable)
    return with_state(create, (variable.name,), write_context_variable, state)


def refill_cache(cached: Any, entries: cpython.CacheEntries) -> None:
    """Computing an entry again could give another result. Its key cannot be hashed yet."""
    defer("an lru_cache", cpython.write_cache, cached, entries)


def _new_cache(function: Any, maxsize: int | None, is_typed: bool) -> object:
    return functools.lru_cache(maxsize, is_typed)(function)


def _fill_cache(cached: Any, state: tuple[dict[str, Any], cpython.CacheEntries]) -> None:
    vars(cached).update(state[0])
    refill_cache(cached, state[1])


def _reduce_cache(cached: Any) -> Reduction:
    state = vars(cached), cpython.read_cache(cached)
    return with_state(_new_cache, cpython.cache_arguments(cached), _fill_cache, state)


def _declare_functions(library: Any, functions: dict[str, dict[str, Any]]) -> None:
    for name, signature in functions.items():
        for part, value in signature.items():
            setattr(getattr(library, name), part, value)


def _reduce_shared_library(library: Any) -> Reduction:
    """Load it again: its handle and its functions are addresses in the rank."""
    parts = ("argtypes", "restype", "errcheck")
    functions = {
        name: {part: getattr(it, part) for part in parts if getattr(it, part) or part == "restype"}
        for name, it in vars(library).items()
        if isinstance(it, library._FuncPtr)
    }
    return with_state(type(library), (library._name,), _declare_functions, functions)


def _reduce_dialect(dialect: Any) -> Reduction:
    options = {name: getattr(dialect, name) for name in dir(dialect) if not name.startswith("_")}
    return functools.partial(_csv.Dialect, **options), ()


def _reduce_counter(counter: Any) -> Reduction:
    """Python 3.14 no longer pickles it."""
    words = repr(counter)[len("count(") : -1].split(",")
    numbers = (int(it) if it.strip(" -").isdigit() else float(it) for it in words)
    return itertools.count, tuple(numbers)


def _reduce_type_variable(variable: Any) -> Reduction:
    create = functools.partial(typing.TypeVar, bound=variable.__bound__)
    return create, (variable.__name__, *variable.__constraints__)


def _new_set(base: Any, members: list[object], table: tuple[bytes, int]) -> object:
    created = base(members)
    is_same_order = len(created) != len(members) or all(map(operator.is_, created, members))
    if cpython.write_set_table(created, members, *table) or is_same_order:
        return created
    ordered = _ordered_subclass(base)(members)
    ordered.order = {member: place for place, member in enumerate(members)}
    return ordered


@functools.lru_cache(maxsize=None)
def _ordered_subclass(base: Any) -> type:
    """For members that hash differently in the worker, where no table has the rank's order."""

    class Ordered(base):  # type: ignore[misc]
        __slots__ = ("order",)

        def __iter__(self) -> typing.Iterator[object]:
            last = len(self.order)
            return iter(sorted(base.__iter__(self), key=lambda it: self.order.get(it, last)))

        def __repr__(self) -> str:
            listed = f"{{{repr(list(self))[1:-1]}}}" if self else ""
            return listed if listed and base is set else f"{base.__name__}({listed})"

        def __reduce__(self) -> Reduction:
            return base, (list(self),)

    Ordered.__name__ = Ordered.__qualname__ = base.__name__
    return Ordered


def reduce_set(members: Any) -> Reduction:
    """Keep the order, by which scripts number their labels. It depends on how the set grew."""
    return _new_set, (type(members), list(members), cpython.read_set_table(members))


def _fill_process_lock(lock: Any, state: dict[str, Any]) -> None:
    vars(lock).update(state)
    lock._make_methods()


def reduce_process_lock(lock: Any) -> Reduction | None:
    """Return None if it is not an unnamed multiprocessing lock, whose own hooks refuse it."""
    is_lock = introspection.find_member(type(lock), "_make_methods") and "_semlock" in vars(lock)
    if not is_lock or lock._semlock.name is not None:
        return None
    if not isinstance(lock._semlock, semaphores.SharedSemaphore):
        remedy = 'Call forkguard.install(workers="server") before the lock is made'
        raise CannotCopy("it was made before the fork server was enabled", remedy)
    state = {name: it for name, it in vars(lock).items() if name not in ("acquire", "release")}
    return with_state(object.__new__, (type(lock),), _fill_process_lock, state)


_BY_CLASS: dict[type, Reducer] = {
    types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
    types.CellType: _reduce_cell,
    types.MappingProxyType: lambda it: (types.MappingProxyType, tuple(gc.get_referents(it))),
    property: lambda it: (property, (it.fget, it.fset, it.fdel, it.__doc__)),
    classmethod: lambda method: (classmethod, (method.__func__,)),
    staticmethod: lambda method: (staticmethod, (method.__func__,)),
    _thread.LockType: _reduce_lock,
    _thread.RLock: _reduce_lock,
    contextvars.ContextVar: _reduce_context_variable,
    cpython.CachedFunction: _reduce_cache,
    _csv.Dialect: _reduce_dialect,
    ctypes.CDLL: _reduce_shared_library,
    ctypes.PyDLL: _reduce_shared_library,
    itertools.count: _reduce_counter,
    typing.TypeVar: _reduce_type_variable,
    weakref.WeakSet: lambda members: (weakref.WeakSet, (list(members),)),
    weakref.WeakKeyDictionary: lambda it: (weakref.WeakKeyDictionary, (dict(it),)),
    weakref.WeakValueDictionary: lambda it: (weakref.WeakValueDictionary, (dict(it),)),
    struct.Struct: lambda layout: (struct.Struct, (layout.format,)),
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), _reduce_dict_view),
    **dict.fromkeys(files.CLASSES, files.reduce_file),
}


def find_reducer(kind: type) -> Reducer | None:
    if issubclass(kind, weakref.ref):
        return lambda reference: (_new_weak_reference, (weakref.ref.__call__(reference),))
    if issubclass(kind, _thread._local) and not is_multiprocessing(kind.__module__):
        return _reduce_thread_local
    return _BY_CLASS.get(kind)
