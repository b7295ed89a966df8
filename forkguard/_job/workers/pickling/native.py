"""Copies the objects that a fork carries and pickle does not."""

from __future__ import annotations

import _csv
import _thread
import contextvars
import ctypes
import functools
import gc
import itertools
import marshal
import struct
import threading
import types
import weakref
from typing import Any, Callable, Container

from forkguard._job.workers import files, fork_hooks, instances, ownership
from forkguard._job.workers.definitions import Reduction, with_state

_PLAIN = {type(None), bool, int, float, complex, str, bytes, bytearray}
_DEFINITIONS = (type, types.FunctionType, types.ModuleType, types.BuiltinFunctionType)
_DEPTH = 6


def _new_cell() -> object:
    return types.CellType()


def _fill_cell(cell: Any, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


def _reduce_cell(cell: Any) -> Reduction:
    try:
        return with_state(_new_cell, (), _fill_cell, (cell.cell_contents,))
    except ValueError:
        return _new_cell, ()


def _new_mapping_proxy(mapping: dict[Any, Any]) -> object:
    return types.MappingProxyType(mapping)


def _new_weak_reference(target: object) -> object:
    return weakref.ref(set() if target is None else target)


def reduce_weak_reference(reference: Any) -> Reduction:
    return _new_weak_reference, (weakref.ref.__call__(reference),)


def _view_of(mapping: dict[Any, Any], kind: str) -> object:
    return getattr(mapping, kind)()


def _reduce_view(view: Any) -> Reduction:
    """It follows the dict behind it, as a mapping proxy does."""
    return _view_of, (gc.get_referents(view)[0], type(view).__name__.partition("_")[2])


def _fill_local(local: Any, attributes: dict[str, Any]) -> None:
    instances.local_attributes(local).update(attributes)


def reduce_local(local: Any) -> Reduction:
    attributes = dict(instances.local_attributes(local))
    return with_state(_thread._local.__new__, (type(local),), _fill_local, attributes)


def _new_lock(is_reentrant: bool, times_held: int) -> object:
    lock = threading.RLock() if is_reentrant else threading.Lock()
    if times_held:
        fork_hooks.hold(lock, times_held)
    return lock


def _new_variable(name: str, default: tuple[object, ...]) -> object:
    return contextvars.ContextVar(name, **dict(zip(["default"], default)))


def _fill_variable(variable: Any, held: tuple[object, ...]) -> None:
    if held:
        variable.set(*held)


def _reduce_variable(variable: Any) -> Reduction:
    try:
        default: tuple[object, ...] = (contextvars.Context().run(variable.get),)
    except LookupError:
        default = ()
    held = (variable.get(),) if variable in contextvars.copy_context() else ()
    return with_state(_new_variable, (variable.name, default), _fill_variable, held)


def _load_library(kind: Any, path: str | None, functions: dict[str, dict[str, Any]]) -> object:
    library = kind(path)
    for name, signature in functions.items():
        for part, value in signature.items():
            setattr(getattr(library, name), part, value)
    return library


def _reduce_library(library: Any) -> Reduction:
    """Its handle and its functions are addresses in the rank."""
    parts = ("argtypes", "restype", "errcheck")
    functions = {
        name: {part: getattr(it, part) for part in parts if getattr(it, part) or part == "restype"}
        for name, it in vars(library).items()
        if isinstance(it, library._FuncPtr)
    }
    return _load_library, (type(library), library._name, functions)


def _new_dialect(options: dict[str, Any]) -> object:
    return _csv.Dialect(**options)


def _reduce_dialect(dialect: Any) -> Reduction:
    options = {name: getattr(dialect, name) for name in dir(dialect) if not name.startswith("_")}
    return _new_dialect, (options,)


def _reduce_counter(counter: Any) -> Reduction:
    """Python 3.14 no longer pickles it."""
    words = repr(counter)[len("count(") : -1].split(",")
    return itertools.count, tuple(
        int(it) if it.strip(" -").isdigit() else float(it) for it in words
    )


BY_TYPE: dict[type, Callable[[Any], Reduction]] = {
    types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
    types.CellType: _reduce_cell,
    types.MappingProxyType: lambda proxy: (_new_mapping_proxy, tuple(gc.get_referents(proxy))),
    property: lambda it: (property, (it.fget, it.fset, it.fdel, it.__doc__)),
    classmethod: lambda method: (classmethod, (method.__func__,)),
    staticmethod: lambda method: (staticmethod, (method.__func__,)),
    _thread.LockType: lambda lock: (_new_lock, (False, fork_hooks.times_held(lock))),
    _thread.RLock: lambda lock: (_new_lock, (True, fork_hooks.times_held(lock))),
    contextvars.ContextVar: _reduce_variable,
    _csv.Dialect: _reduce_dialect,
    ctypes.CDLL: _reduce_library,
    ctypes.PyDLL: _reduce_library,
    itertools.count: _reduce_counter,
    weakref.WeakSet: lambda members: (weakref.WeakSet, (list(members),)),
    weakref.WeakKeyDictionary: lambda it: (weakref.WeakKeyDictionary, (dict(it),)),
    weakref.WeakValueDictionary: lambda it: (weakref.WeakValueDictionary, (dict(it),)),
    struct.Struct: lambda layout: (struct.Struct, (layout.format,)),
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), _reduce_view),
    **files.BY_TYPE,
}


def _can_be_copied(value: Any, is_trusted: bool) -> bool:
    kind = type(value)
    package = str(instances.native_base(kind).__module__).partition(".")[0]
    if kind in BY_TYPE or issubclass(kind, (weakref.ref, _thread._local)) or package == "numpy":
        return True
    if package == "torch" and hasattr(kind, "untyped_storage"):
        return bool(value.device.type == "cpu")
    try:
        return (is_trusted or package == "torch" or ownership.is_standard(package)) and bool(
            value.__reduce_ex__(5)
        )
    except Exception:
        return False


def holds_native(value: object, in_server: Container[int], *, if_picklable: bool = True) -> bool:
    """Say whether an object leads to a native one, within a few steps.

    Those of Python, NumPy and PyTorch count only if they cannot be copied. Without `if_picklable`
    the same goes for those of any library.
    """
    level, seen = [value], set()
    for _ in range(_DEPTH):
        inner = []
        for item in level:
            kind = type(item)
            if kind in _PLAIN or id(item) in seen:
                continue
            seen.add(id(item))
            if issubclass(kind, _DEFINITIONS):
                continue
            if instances.is_pure_python(kind) or kind in (types.MethodType, functools.partial):
                if id(item) not in in_server:
                    inner.append(item)
            elif not _can_be_copied(item, not if_picklable):
                return True
        level = gc.get_referents(*inner)
    return False
