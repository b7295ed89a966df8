"""Reads the contents of any object as a dict, and writes them back, past the object's own hooks."""

from __future__ import annotations

import _thread
import collections
import contextlib
import contextvars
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

from forkguard._job.workers import caches, definitions, fork_hooks, instances, memory, raw_memory

Contents = Dict[Any, Any]

ITEMS = "<items>"  # A tuple. A dict's keys and values alternate in it.
STATE = "<state>"  # What a native object holds besides attributes and items.

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, types.CodeType})
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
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
_read_fields = operator.attrgetter(*_FUNCTION_FIELDS)


def _sample() -> None:
    pass


_FUNCTION_DICT = raw_memory.word_holding(_sample, vars(_sample))


class _State(NamedTuple):
    read: Callable[[Any], object]
    write: Callable[[Any, Any], object]
    to_carry: Callable[[Any], object] | None = None  # Where read() gives a checksum.
    is_polled: bool = True  # Or else detector.py notices a change.


def _pickled_state(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value.__reduce_ex__(2)[2])
    except Exception:
        return None


def _write_buffer(value: Any, data: Any) -> None:
    value[:] = data


def _write_c_data(data: Any, held: bytes) -> None:
    raw_memory.bytes_at(ctypes.addressof(data), len(held))[:] = held


def _plain(array: Any) -> Any:
    ndarray = sys.modules["numpy"].ndarray
    return ndarray.view(array, ndarray)


def _write_array(array: Any, data: Any) -> None:
    was_writable, array.flags.writeable = array.flags.writeable, True
    _plain(array)[...] = data
    array.flags.writeable = was_writable


def _array_checksum(array: Any) -> int:
    return zlib.crc32(_plain(array).tobytes("A"))


def _read_variable(variable: Any) -> tuple[object, ...]:
    if variable not in contextvars.copy_context():
        return ()
    # A capsule is native state, such as NumPy's errstate, which native_settings.py carries.
    return () if type(variable.get()).__name__ == "PyCapsule" else (variable.get(),)


def _write_local(local: Any, members: tuple[tuple[str, object], ...]) -> None:
    instances.local_attributes(local).clear()
    instances.local_attributes(local).update(members)


_LOCK = _State(fork_hooks.times_held, fork_hooks.hold)
_STATES: dict[type, _State] = {
    _thread.LockType: _LOCK,
    _thread.RLock: _LOCK,
    _thread._local: _State(lambda it: tuple(instances.local_attributes(it).items()), _write_local),
    contextvars.ContextVar: _State(_read_variable, lambda it, held: held and it.set(*held)),
    bytearray: _State(zlib.crc32, _write_buffer, bytes),
    memory.C_DATA: _State(memory.c_data_bytes, _write_c_data, memory.c_data_bytes),
    caches.CachedFunction: _State(caches.entries_of, caches.refill, is_polled=False),
}


def _state_of(kind: Any) -> _State | None:
    for base in kind.__mro__:
        if base in _STATES:
            return _STATES[base]
        if (base.__module__, base.__name__) == ("numpy", "ndarray"):
            return _State(_array_checksum, _write_array, _plain)
        if (base.__module__, base.__name__) == ("array", "array"):
            return _State(zlib.crc32, _write_buffer, base.__copy__)
    if instances.is_pure_python(kind) or issubclass(kind, BaseException):
        return None
    is_mutable = instances.member_of(kind, "__hash__") in (None, object.__hash__)
    if is_mutable and instances.member_of(kind, "__setstate__"):
        return _State(_pickled_state, lambda it, state: it.__setstate__(pickle.loads(state)))
    return None


class Layout:
    """Where the instances of one class keep their contents."""

    def __init__(self, kind: type) -> None:
        bases = kind.__mro__
        self.parts = next((_PARTS[base] for base in bases if base in _PARTS), None)
        if tuple in bases and not instances.is_pure_python(kind):  # Such as sys.float_info.
            self.parts = None
        self.container: Any = next((base for base in bases if base in _CONTAINERS), None)
        self.state = _state_of(kind)
        self.is_buffer = bool(self.state and self.state.to_carry)
        self.is_class = type in bases
        self.has_dict = bool(kind.__dictoffset__) and _thread._local not in bases
        self.slots = instances.slots_of(kind)
        if kind is types.CellType:
            self.slots = {"cell_contents": vars(kind)["cell_contents"]}
        self.can_change_class = instances.is_heap_type(kind) or kind is types.ModuleType
        self.fixed = ("bit_generator",) if kind.__module__ == "numpy.random._generator" else ()
        self.is_opaque = not any(
            (self.has_dict, self.slots, self.container, self.state, self.fixed)
        )


layout_of = instances.per_class(Layout)


def namespace_of(value: Any) -> dict[str, Any]:
    if issubclass(type(value), type):
        return gc.get_referents(type.__dict__["__dict__"].__get__(value))[0]  # type: ignore[no-any-return]
    return instances.attributes_of(value)


def items_of(value: Any, container: Any) -> tuple[object, ...]:
    if issubclass(container, dict):
        return tuple(itertools.chain.from_iterable(list(container.items(value))))
    return tuple(container.__iter__(value))


def function_attributes(function: object) -> dict[str, Any] | None:
    """vars() would give each of a library's many functions a dict."""
    has_dict = raw_memory.WORDS[raw_memory.first_word(function) + _FUNCTION_DICT]
    return vars(function) if has_dict else None


def read(value: Any) -> Contents:
    kind = type(value)
    contents: Contents
    if kind is types.FunctionType:
        contents = {name: it for name, it in zip(_FUNCTION_FIELDS, _read_fields(value)) if it}
        contents.update(function_attributes(value) or ())
        return contents
    if kind is dict or kind is list:
        return {ITEMS: items_of(value, kind)}
    layout = layout_of(kind)
    if layout.is_class:
        return {"__bases__": value.__bases__, **definitions.class_members(value)}
    contents = dict.copy(namespace_of(value)) if layout.has_dict else {}
    if layout.can_change_class:
        contents["__class__"] = kind
    if layout.slots:
        contents.update(instances.read_slots(value, layout.slots))
    for name in layout.fixed:
        contents[name] = getattr(value, name, None)
    if layout.container:
        contents[ITEMS] = items_of(value, layout.container)
    if layout.state:
        contents[STATE] = layout.state.read(value)
    return contents


def _write_items(target: Any, container: Any, items: tuple[Any, ...]) -> None:
    """Entries under an address belong to the process, so the worker keeps its own."""
    if issubclass(container, dict):
        own = [pair for pair in container.items(target) if raw_memory.is_address(pair[0])]
        container.clear(target)
        for key, member in (*own, *zip(items[::2], items[1::2])):
            with contextlib.suppress(Exception):  # The key's hash needs something absent.
                container.__setitem__(target, key, member)
    elif container is set:
        own = list(filter(raw_memory.is_address, set.__iter__(target)))
        set.clear(target)
        for member in (*own, *items):
            with contextlib.suppress(Exception):
                set.add(target, member)
    else:
        container.clear(target)
        container.extend(target, items)


def write(target: Any, name: Any, value: Any) -> None:
    layout = layout_of(type(target))
    if name == ITEMS:
        _write_items(target, layout.container, value)
    elif name == STATE and layout.state:
        layout.state.write(target, value)
    elif name in layout.slots:
        layout.slots[name].__set__(target, value)
    elif name == "__class__" and not layout.is_class:
        vars(object)[name].__set__(target, value)
    elif layout.is_class:
        definitions.set_class_attribute(target, name, value)
    elif type(target) is types.FunctionType:
        if name != "__closure__":
            setattr(target, name, value)
    elif name not in layout.fixed:
        namespace_of(target)[name] = value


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
            del namespace_of(target)[name]


def is_same(one: Any, other: Any) -> bool:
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


def are_same(one: Contents, other: Contents) -> bool:
    if one.keys() != other.keys():
        return False
    return is_same(tuple(one.values()), tuple(map(other.__getitem__, one)))
