"""Reads the contents of any object as a dict, and writes them back, bypassing its own methods."""

from __future__ import annotations

import _thread
import array
import collections
import contextlib
import ctypes
import functools
import gc
import itertools
import operator
import pickle
import sys
import types
import weakref
import zlib
from typing import Any, Callable, Dict, NamedTuple

from forkguard._job.workers.base import c_api, cpython, introspection
from forkguard._job.workers.pickling import buffers, definitions, native

Contents = Dict[Any, Any]  # Attributes by name, and these two keys:
ITEMS = "<items>"  # A tuple of a container's items. A dict's keys and values alternate in it.
STATE = "<state>"  # What a native object holds besides attributes and items.

ATOMS = introspection.CONSTANTS | {types.CodeType}  # Compared by value.
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
# Immutable objects, which count as the objects that they are made of.
_PARTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    tuple: lambda it: tuple(tuple.__iter__(it)),
    frozenset: lambda it: tuple(frozenset.__iter__(it)),
    types.MethodType: lambda it: (it.__func__, it.__self__),
    types.MappingProxyType: lambda it: tuple(gc.get_referents(it)),
    functools.partial: lambda it: (it.func, it.args, it.keywords),
    classmethod: lambda it: (it.__func__,),
    staticmethod: lambda it: (it.__func__,),
    weakref.ref: lambda it: (weakref.ref.__call__(it),),
    property: lambda it: (it.fget, it.fset, it.fdel),
}
_FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__", "__closure__")
_read_function_fields = operator.attrgetter(*_FUNCTION_FIELDS)


class _BufferState(NamedTuple):
    read: Callable[[Any], object]  # A checksum, so that the snapshot need not hold the data.
    write: Callable[[Any, Any], object]
    read_data: Callable[[Any], object]


def _read_pickled_state(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value.__reduce_ex__(2)[2])
    except Exception:
        return None


def _write_buffer(value: Any, data: Any) -> None:
    value[:] = data


def _read_c_data(data: Any) -> bytes | None:
    if buffers.holds_pointers(type(data)):
        return None
    return ctypes.string_at(ctypes.addressof(data), ctypes.sizeof(data))


def _write_c_data(data: Any, held: bytes) -> None:
    ctypes.memmove(ctypes.addressof(data), held, len(held))


def _as_ndarray(value: Any) -> Any:
    ndarray = sys.modules["numpy"].ndarray
    return ndarray.view(value, ndarray)


def _write_ndarray(value: Any, data: Any) -> None:
    was_writable, value.flags.writeable = value.flags.writeable, True
    _as_ndarray(value)[...] = data
    value.flags.writeable = was_writable


_NDARRAY = _BufferState(
    lambda it: zlib.crc32(_as_ndarray(it).tobytes("A")), _write_ndarray, _as_ndarray
)
_STATES: dict[type, native.State | _BufferState] = {
    **native.STATES,
    bytearray: _BufferState(zlib.crc32, _write_buffer, bytes),
    array.array: _BufferState(zlib.crc32, _write_buffer, array.array.__copy__),
    buffers.C_DATA: _BufferState(_read_c_data, _write_c_data, _read_c_data),
}


def _find_state(kind: Any) -> Any:
    if "numpy.ndarray" in introspection.base_names(kind):
        return _NDARRAY
    if state := next((_STATES[base] for base in kind.__mro__ if base in _STATES), None):
        return state
    if introspection.is_pure_python(kind) or issubclass(kind, BaseException):
        return None
    is_mutable = introspection.find_member(kind, "__hash__") in (None, object.__hash__)
    if is_mutable and introspection.find_member(kind, "__setstate__"):
        return native.State(_read_pickled_state, lambda it, st: it.__setstate__(pickle.loads(st)))
    return None


class Layout:
    """Where the instances of one class keep their contents."""

    def __init__(self, kind: type) -> None:
        bases = kind.__mro__
        self.parts = next((_PARTS[base] for base in bases if base in _PARTS), None)
        if tuple in bases and not introspection.is_pure_python(kind):  # Such as sys.float_info.
            self.parts = None
        self.container: Any = next((base for base in bases if base in _CONTAINERS), None)
        self.state = _find_state(kind)
        self.is_buffer = isinstance(self.state, _BufferState)
        self.is_class = type in bases
        self.has_dict = bool(kind.__dictoffset__) and _thread._local not in bases
        self.slots = introspection.slots_of(kind)
        if kind is types.CellType:
            self.slots = {"cell_contents": vars(kind)["cell_contents"]}
        self.can_change_class = introspection.is_heap_type(kind) or kind is types.ModuleType
        # Attributes that cannot be set, but hold an object that can change.
        self.read_only = ("bit_generator",) if kind.__module__ == "numpy.random._generator" else ()
        self.is_opaque = not any(
            (self.has_dict, self.slots, self.container, self.state, self.read_only)
        )


layout_of = introspection.per_class(Layout)


def _read_items(value: Any, container: Any) -> tuple[object, ...]:
    if issubclass(container, dict):
        return tuple(itertools.chain.from_iterable(list(container.items(value))))
    return tuple(container.__iter__(value))


def read(value: Any) -> Contents:
    kind = type(value)
    found: Contents
    if kind is types.FunctionType:
        found = {name: it for name, it in zip(_FUNCTION_FIELDS, _read_function_fields(value)) if it}
        if cpython.function_has_dict(value):
            found.update(vars(value))
        return found
    if kind is dict or kind is list:
        return {ITEMS: _read_items(value, kind)}
    layout = layout_of(kind)
    if layout.is_class:
        return {"__bases__": value.__bases__, **definitions.class_members(value)}
    found = dict.copy(c_api.instance_dict(value)) if layout.has_dict else {}
    if layout.can_change_class:
        found["__class__"] = kind
    if layout.slots:
        found.update(introspection.read_slots(value, layout.slots))
    for name in layout.read_only:
        found[name] = getattr(value, name, None)
    if layout.container:
        found[ITEMS] = _read_items(value, layout.container)
    if layout.state:
        found[STATE] = layout.state.read(value)
    return found


def _write_items(target: Any, container: Any, items: tuple[Any, ...]) -> None:
    """A key that is an address belongs to one process, so the worker keeps its own such entries."""
    if issubclass(container, dict):
        entries = [pair for pair in container.items(target) if c_api.is_address(pair[0])]
        add, entries = container.__setitem__, [*entries, *zip(items[::2], items[1::2])]
    elif container is set:
        add, entries = set.add, [*zip(filter(c_api.is_address, set.__iter__(target))), *zip(items)]
    else:
        add, entries = container.extend, [(items,)]
    container.clear(target)
    for entry in entries:
        with contextlib.suppress(Exception):  # Hashing the key needs a placeholder.
            add(target, *entry)


def write(target: Any, name: Any, value: Any) -> None:
    layout = layout_of(type(target))
    if name == ITEMS:
        _write_items(target, layout.container, value)
    elif name == STATE and layout.state:
        layout.state.write(target, value)
    elif name in layout.slots:
        layout.slots[name].__set__(target, value)
    elif layout.is_class:
        definitions.set_class_member(target, name, value)
    elif name == "__class__":
        vars(object)[name].__set__(target, value)
    elif type(target) is types.FunctionType:
        if name != "__closure__":
            setattr(target, name, value)
    elif name not in layout.read_only:
        c_api.instance_dict(target)[name] = value


def delete(target: Any, name: Any) -> None:
    layout = layout_of(type(target))
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        if name in layout.slots:
            layout.slots[name].__delete__(target)
        elif layout.is_class:
            type.__delattr__(target, name)
        elif type(target) is types.FunctionType:
            delattr(target, name)
        else:
            del c_api.instance_dict(target)[name]


def is_same(one: Any, other: Any) -> bool:
    """Compare atoms and tuples by value, and everything else by identity."""
    if one is other:
        return True
    kind = type(one)
    if kind is not type(other):
        return False
    if kind is tuple:
        return len(one) == len(other) and (
            all(map(operator.is_, one, other)) or all(map(is_same, one, other))
        )
    if kind is frozenset:
        return set(map(id, one)) == set(map(id, other))
    return kind in ATOMS and bool(one == other)


def is_same_contents(one: Contents, other: Contents) -> bool:
    if one.keys() != other.keys():
        return False
    return is_same(tuple(one.values()), tuple(map(other.__getitem__, one)))
