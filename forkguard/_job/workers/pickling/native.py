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
import socket
import struct
import types
import typing
import weakref
from typing import Any, Callable, NamedTuple

from forkguard._job.workers.base import cpython, introspection
from forkguard._job.workers.base.introspection import all_attributes, thread_local_dict
from forkguard._job.workers.base.packages import is_multiprocessing
from forkguard._job.workers.pickling import files, reduction
from forkguard._job.workers.pickling.reduction import CannotCopy, Reducer, Reduction, with_state
from forkguard._job.workers.process import fork_hooks, semaphores


def _fill_cell(cell: Any, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


def _reduce_cell(cell: Any) -> Reduction:
    try:
        return with_state(types.CellType, (), _fill_cell, (cell.cell_contents,))
    except ValueError:  # It is empty.
        return types.CellType, ()


def _new_weak_reference(target: object) -> object:
    return weakref.ref(set() if target is None else target)  # A dead reference.


def _reduce_weak_reference(reference: Any) -> Reduction:
    if type(reference) is weakref.WeakMethod and (method := reference()):
        return weakref.WeakMethod, (method,)
    return _new_weak_reference, (weakref.ref.__call__(reference),)


def _new_socket(descriptor: int, constants: tuple[int, int, int], timeout: float | None) -> object:
    if descriptor < 0:
        return socket.socket.__new__(socket.socket)
    created = socket.socket(*constants, descriptor)
    created.settimeout(timeout)
    return created


def _reduce_socket(end: Any) -> Reduction:
    """multiprocessing's own reducer loses the timeout, and fails for a closed socket."""
    arguments = end.fileno(), (end.family, end.type, end.proto), end.gettimeout()
    return reduction.with_attributes((_new_socket, arguments), all_attributes(end))


def _reduce_dict_view(view: Any) -> Reduction:
    method = type(view).__name__.partition("_")[2]
    return operator.methodcaller(method), (gc.get_referents(view)[0],)


def _write_thread_local(local: Any, attributes: tuple[tuple[str, object], ...]) -> None:
    thread_local_dict(local).clear()
    thread_local_dict(local).update(attributes)


def _read_context_variable(variable: Any) -> tuple[object, ...]:
    """Return () if it is not set."""
    if variable not in contextvars.copy_context():
        return ()
    # A capsule is native state, such as NumPy's errstate, which native_settings.py copies.
    return () if type(variable.get()).__name__ == "PyCapsule" else (variable.get(),)


def _write_context_variable(variable: Any, value: tuple[object, ...]) -> None:
    if value:
        variable.set(*value)


def _create_context_variable(variable: Any) -> Reduction:
    create: Any = contextvars.ContextVar
    with contextlib.suppress(LookupError):  # It has no default.
        create = functools.partial(create, default=contextvars.Context().run(variable.get))
    return create, (variable.name,)


def _write_cache(cached: Any, entries: cpython.CacheEntries) -> None:
    """Computing an entry again could give another result. Its key cannot be hashed yet."""
    reduction.defer("an lru_cache", cpython.write_cache, cached, entries)


def _new_cache(function: Any, maxsize: int | None, is_typed: bool) -> object:
    return functools.lru_cache(maxsize, is_typed)(function)


class State(NamedTuple):
    """The hidden state of a native object. libraries/ also uses it, to update one in place."""

    read: Callable[[Any], object]
    write: Callable[[Any, Any], object]


_LOCK = State(fork_hooks.times_held, fork_hooks.hold_during_hooks)
STATES: dict[type, State] = {
    _thread.LockType: _LOCK,
    _thread.RLock: _LOCK,
    _thread._local: State(lambda it: tuple(thread_local_dict(it).items()), _write_thread_local),
    contextvars.ContextVar: State(_read_context_variable, _write_context_variable),
    cpython.CachedFunction: State(cpython.read_cache, _write_cache),
}


def _with_hidden_state(value: Any, create: Any, arguments: tuple[Any, ...] = ()) -> Reduction:
    state = STATES[introspection.native_base(type(value))]
    return with_state(create, arguments, state.write, state.read(value) or None)


def _reduce_cache(cached: Any) -> Reduction:
    reduced = _with_hidden_state(cached, _new_cache, cpython.cache_arguments(cached))
    return reduction.with_attributes(reduced, dict(vars(cached)))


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
    options = {it: getattr(variable, f"__{it}__") for it in ("bound", "covariant", "contravariant")}
    create = functools.partial(typing.TypeVar, variable.__name__, **options)
    return create, variable.__constraints__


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
    _thread.LockType: lambda lock: _with_hidden_state(lock, _thread.allocate_lock),
    _thread.RLock: lambda lock: _with_hidden_state(lock, _thread.RLock),
    contextvars.ContextVar: lambda it: _with_hidden_state(it, *_create_context_variable(it)),
    cpython.CachedFunction: _reduce_cache,
    _csv.Dialect: _reduce_dialect,
    ctypes.CDLL: _reduce_shared_library,
    ctypes.PyDLL: _reduce_shared_library,
    itertools.count: _reduce_counter,
    typing.TypeVar: _reduce_type_variable,
    weakref.WeakSet: lambda members: (weakref.WeakSet, (list(members),)),
    weakref.WeakKeyDictionary: lambda it: (weakref.WeakKeyDictionary, (dict(it),)),
    weakref.WeakValueDictionary: lambda it: (weakref.WeakValueDictionary, (dict(it),)),
    socket.socket: _reduce_socket,
    struct.Struct: lambda layout: (struct.Struct, (layout.format,)),
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), _reduce_dict_view),
    **dict.fromkeys(files.CLASSES, files.reduce_file),
}


def find_reducer(kind: type) -> Reducer | None:
    if issubclass(kind, weakref.ref):
        return _reduce_weak_reference
    if issubclass(kind, _thread._local) and not is_multiprocessing(kind.__module__):
        return lambda local: _with_hidden_state(local, _thread._local.__new__, (kind,))
    return _BY_CLASS.get(kind)
