"""Copies instances as a fork does: attribute by attribute, without running their pickling hooks."""

from __future__ import annotations

import _thread
import collections
import ctypes
import functools
import types
from typing import Any, Callable, TypeVar

from forkguard._job.workers.definitions import Reduction, with_state
from forkguard._job.workers.raw_memory import WORD, WORDS, first_word, is_address

T = TypeVar("T")

_HEAP_TYPE = 1 << 9
_MAPPINGS = (collections.defaultdict, collections.OrderedDict, dict)
_COLLECTIONS = (*_MAPPINGS, list, set)
_VALUES = (tuple, frozenset, str, bytes, int, float)
_HOOKS = ("__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
_REDUCERS = ("__reduce__", "__reduce_ex__")
_ATOMS = (type(None), bool, int, float, str, bytes)
_POINTER = ctypes.c_void_p
_get_dict = ctypes.PYFUNCTYPE(ctypes.py_object, _POINTER, _POINTER)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def per_class(compute: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache by identity: a metaclass can make its classes equal, or unhashable."""
    known: dict[int, tuple[type, T]] = {}

    @functools.wraps(compute)
    def cached(kind: type) -> T:
        try:
            return known[id(kind)][1]
        except KeyError:
            return known.setdefault(id(kind), (kind, compute(kind)))[1]

    return cached


def member_of(kind: type, name: str) -> Any:
    """getattr() would ask the metaclass and run descriptors."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def is_lazy(kind: type) -> bool:
    return member_of(kind, "__getattr__") is not None


def is_heap_type(kind: type) -> bool:
    return bool(kind.__flags__ & _HEAP_TYPE)


class _WrittenInPython:
    pass


def _deallocator(kind: type) -> int:
    return WORDS[first_word(kind) + object.__basicsize__ // WORD + 4]  # tp_dealloc


@per_class
def native_base(kind: type) -> type:
    """Return the nearest class that native code defines, which decides what an instance holds."""
    while kind.__base__ and _is_written_in_python(kind):
        kind = kind.__base__
    return kind


def _is_written_in_python(kind: type) -> bool:
    members = vars(kind)
    is_made_natively = type(members.get("__new__")) is types.BuiltinFunctionType and (
        members["__new__"].__self__ is kind
    )
    return not is_made_natively and _deallocator(kind) == _deallocator(_WrittenInPython)


def is_collection(kind: type) -> bool:
    return native_base(kind) in _COLLECTIONS


def is_plain_exception(kind: type) -> bool:
    base = native_base(kind)
    return issubclass(base, Exception) and base.__basicsize__ == Exception.__basicsize__


def is_pure_python(kind: type) -> bool:
    return native_base(kind) in (object, types.SimpleNamespace, *_COLLECTIONS, *_VALUES)


@per_class
def slots_of(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base) or base is collections.defaultdict
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    }


def read_slots(value: object, slots: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for name, slot in slots.items():
        try:
            found[name] = slot.__get__(value)
        except (AttributeError, ValueError):  # It is empty.
            continue
    return found


def attributes_of(value: object) -> dict[str, Any]:
    """Return the real __dict__, whatever the class says about that name."""
    return _get_dict(id(value), None)  # type: ignore[no-any-return]


def local_attributes(local: Any) -> dict[str, Any]:
    return _thread._local.__getattribute__(local, "__dict__")  # type: ignore[no-any-return]


def _definers(kind: type, names: tuple[str, ...]) -> list[type]:
    """Return the classes, written in Python, whose version of one of these methods is in use."""
    found = (next((base for base in kind.__mro__ if name in vars(base)), object) for name in names)
    return [base for base in found if _is_written_in_python(base)]


@per_class
def reducer_definers(kind: type) -> list[type]:
    return _definers(kind, _REDUCERS)


@per_class
def hook_definers(kind: type) -> list[type]:
    return (
        []
        if issubclass(kind, tuple) and not reducer_definers(kind)
        else _definers(kind, _HOOKS + _REDUCERS)
    )


def _new(kind: Any, base: Any, arguments: tuple[Any, ...], first: dict[str, Any] | None) -> object:
    instance = base.__new__(kind, *arguments)
    if first:
        _set_attributes(instance, first)
    return instance


def _set_attributes(instance: object, attributes: dict[str, Any]) -> None:
    slots = slots_of(type(instance))
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(instance, value)
        else:
            attributes_of(instance)[name] = value


def _fill(instance: Any, state: tuple[Any, ...]) -> None:
    attributes, slots, items = state
    if attributes is not None:
        try:  # The dict itself, since something else may refer to it too.
            object.__setattr__(instance, "__dict__", attributes)
        except (AttributeError, TypeError):
            attributes_of(instance).update(attributes)
    if slots:
        _set_attributes(instance, slots)
    if items:
        base: Any = native_base(type(instance))
        if base in _MAPPINGS:
            for key, value in items:
                base.__setitem__(instance, key, value)
        else:
            (base.extend if base is list else base.update)(instance, items)


def all_attributes(value: object) -> dict[str, Any]:
    kind = type(value)
    in_dict = attributes_of(value) if kind.__dictoffset__ else {}
    return {**in_dict, **read_slots(value, slots_of(kind))}


@per_class
def _traits(kind: type) -> tuple[Any, dict[str, Any], bool, bool]:
    """Return its native base, its slots, and whether it has a finalizer and a hash of its own."""
    has_own_hash = member_of(kind, "__hash__") is not None and bool(_definers(kind, ("__hash__",)))
    return native_base(kind), slots_of(kind), member_of(kind, "__del__") is not None, has_own_hash


def reduce_directly(value: Any) -> Reduction:
    """For an instance of a class that is_pure_python(), or is_plain_exception()."""
    kind = type(value)
    base, descriptors, has_finalizer, has_own_hash = _traits(kind)
    if has_finalizer and any(map(is_address, all_attributes(value).values())):
        raise TypeError("it holds a native pointer")
    arguments: tuple[Any, ...] = ()
    items, first = None, None
    if base in _COLLECTIONS:
        items = list(base.items(value) if base in _MAPPINGS else base.__iter__(value))
    elif base is frozenset:
        arguments = (list(base.__iter__(value)),)
    elif base in _VALUES:
        arguments = base.__getnewargs__(value)
    elif issubclass(base, BaseException):
        arguments = value.args
    if has_own_hash:  # In a cycle, a set takes it in before it is filled.
        first = {name: it for name, it in all_attributes(value).items() if type(it) in _ATOMS}
    attributes = attributes_of(value) if kind.__dictoffset__ else None
    slots = descriptors and read_slots(value, descriptors)
    state = attributes, slots or None, items
    return with_state(_new, (kind, base, arguments, first), _fill, state)


def set_state(instance: Any, state: Any) -> None:
    """As pickle does, but that asks an empty instance for __setstate__, which __getattr__ fails."""
    if member_of(type(instance), "__setstate__"):
        instance.__setstate__(state)
    else:
        for attributes in state if isinstance(state, tuple) else (state,):
            _set_attributes(instance, attributes or {})


def _complete(instance: object, state: tuple[Any, ...]) -> None:
    fill, given, attributes = state
    if given is not None:
        fill(instance, given)
    if attributes:
        _set_attributes(instance, attributes)


def completed(value: object, reduction: Any, attributes: dict[str, Any] | None) -> Any:
    """Return a reduction that also sets these attributes, which the given one may leave out."""
    if isinstance(reduction, str) or not (attributes or is_lazy(type(value))):
        return reduction
    create, arguments, state, items, pairs, fill = (*reduction, *[None] * 4)[:6]
    return create, arguments, (fill or set_state, state, attributes), items, pairs, _complete
