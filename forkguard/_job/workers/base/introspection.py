"""Facts about a class, found without running any code of the class or of its metaclass."""

from __future__ import annotations

import _thread
import collections
import types
from typing import Any, Callable, TypeVar

from forkguard._job.workers.base import c_api

T = TypeVar("T")

MAPPINGS = (collections.defaultdict, collections.OrderedDict, dict)
COLLECTIONS = (*MAPPINGS, list, set)
VALUES = (tuple, frozenset, str, bytes, int, float)
CONSTANTS = frozenset({type(None), bool, int, float, complex, str, bytes})

_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_DEALLOCATOR = 52  # Py_tp_dealloc


def per_class(compute: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache a function of a class by id(): a metaclass can make classes equal, or unhashable."""
    known: dict[int, tuple[type, T]] = {}

    def cached(kind: type) -> T:
        try:
            return known[id(kind)][1]
        except KeyError:
            return known.setdefault(id(kind), (kind, compute(kind)))[1]

    return cached


def find_member(kind: type, name: str) -> Any:
    """getattr() would ask the metaclass, and run descriptors."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


@per_class
def base_names(kind: type) -> frozenset[str]:
    """Return "module.Class" for the class and its bases, to test for one that is not imported."""
    return frozenset(f"{getattr(it, '__module__', '')}.{it.__name__}" for it in kind.__mro__)


def is_definition(value: object) -> bool:
    return issubclass(type(value), (type, types.FunctionType, types.ModuleType))


def is_heap_type(kind: type) -> bool:
    return bool(kind.__flags__ & _HEAP_TYPE)


class _PythonClass:
    pass


def is_written_in_python(kind: type) -> bool:
    new = vars(kind).get("__new__")
    if not is_heap_type(kind) or (type(new) is types.BuiltinFunctionType and new.__self__ is kind):
        return False
    ours, python = (c_api.get_type_slot(id(it), _DEALLOCATOR) for it in (kind, _PythonClass))
    return bool(ours == python)


@per_class
def native_base(kind: type) -> type:
    """Return the nearest base that is written in C, which decides what an instance holds."""
    while kind.__base__ and is_written_in_python(kind):
        kind = kind.__base__
    return kind


def is_pure_python(kind: type) -> bool:
    """Say whether attributes and items are all the state that an instance has."""
    return native_base(kind) in (object, types.SimpleNamespace, *COLLECTIONS, *VALUES)


def python_definers(kind: type, names: tuple[str, ...]) -> list[type]:
    """Return the bases, written in Python, whose version of one of these methods is in use."""
    found = (next((base for base in kind.__mro__ if name in vars(base)), object) for name in names)
    return list(filter(is_written_in_python, found))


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
        except (AttributeError, ValueError):  # The slot or cell is empty.
            continue
    return found


def all_attributes(value: object) -> dict[str, Any]:
    kind = type(value)
    in_dict = c_api.instance_dict(value) if kind.__dictoffset__ else {}
    return {**in_dict, **read_slots(value, slots_of(kind))}


def set_attributes(instance: object, attributes: dict[str, Any]) -> None:
    slots = slots_of(type(instance))
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(instance, value)
        else:
            c_api.instance_dict(instance)[name] = value


def thread_local_dict(local: Any) -> dict[str, Any]:
    return _thread._local.__getattribute__(local, "__dict__")  # type: ignore[no-any-return]
