"""Copies functions and classes, so that no module of the job's has to run again in a worker.

A copied function keeps its module's namespace as its globals, so `global` works as after a fork.
"""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import abc
import builtins
import contextlib
import functools
import sys
import types
from importlib import import_module
from typing import Any, Tuple

Reduction = Tuple[Any, ...]
REGISTERED = "_abc_impl"

_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"),
    "__dict__",
    "__annotate__" if sys.version_info >= (3, 14) else "__annotations__",
)
_NEEDED_AT_CREATION = ("__module__", "__doc__", "__slots__", "__orig_bases__")
_CTYPES_LAYOUT = ("_pack_", "_type_", "_length_", "_fields_")
_MADE_BY_TYPE = (types.MemberDescriptorType, types.GetSetDescriptorType)

_subclass_hooks: list[tuple[type, object]] = []


def is_importable(value: Any, name: str | None = None) -> bool:
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    for part in (name or value.__qualname__).split("."):
        found = getattr(found, part, None)
    return found is value


@functools.lru_cache(maxsize=None)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Return every name that the code may look up: as a global, an attribute or by a string."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= names_in(constant)
        elif isinstance(constant, str):
            names.add(constant)
    return frozenset(names)


@functools.lru_cache(maxsize=None)
def globals_in(code: types.CodeType) -> frozenset[str]:
    """Exact, and much slower than names_in()."""
    import dis

    loads = ("LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    inner = (globals_in(part) for part in code.co_consts if isinstance(part, types.CodeType))
    return frozenset(i.argval for i in dis.get_instructions(code) if i.opname in loads).union(
        *inner
    )


def with_state(create: Any, arguments: tuple[Any, ...], fill: Any, state: object) -> Reduction:
    """The state may refer back to the object."""
    return create, arguments, state, None, None, fill


def _new_function(code: types.CodeType, home: str | None, closure: Any) -> types.FunctionType:
    namespace = vars(import_module(home)) if home else {"__builtins__": builtins}
    return types.FunctionType(code, namespace, None, None, closure)


def _fill_function(function: types.FunctionType, state: tuple[dict[str, Any], ...]) -> None:
    attributes, global_values = state
    for name, value in attributes.items():
        setattr(function, name, value)
    function.__globals__.update(global_values)


def reduce_function(function: Any, home: str | None, global_values: dict[str, Any]) -> Reduction:
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    arguments = function.__code__, home, function.__closure__
    return with_state(_new_function, arguments, _fill_function, (attributes, global_values))


def _new_class(meta: Any, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    if meta.__module__ == "_ctypes":
        return meta(name, bases, members)  # type: ignore[no-any-return]
    try:
        created: type = type.__new__(meta, name, bases, members)  # The metaclass has had its say.
    except TypeError:  # It is written in C.
        return meta(name, bases, members)  # type: ignore[no-any-return]
    if isinstance(created, abc.ABCMeta):
        _abc._abc_init(created)
    return created


def registered_with(abstract: Any) -> frozenset[type]:
    """Return the classes that were given to an abstract class's register()."""
    classes = (reference() for reference in _abc._get_dump(abstract)[0])
    return frozenset(kind for kind in classes if kind is not None)


def class_members(kind: type) -> dict[str, Any]:
    members = dict(type.__dict__["__dict__"].__get__(kind))
    members.pop("__slotnames__", None)  # Pickling leaves it behind.
    if REGISTERED in members and issubclass(type(kind), abc.ABCMeta):
        members[REGISTERED] = registered_with(kind)
    return members


def set_class_attribute(kind: Any, name: str, value: Any) -> None:
    if name == REGISTERED:
        for registered in value:
            if issubclass(type(registered), type):  # Or it is absent, and has no instances.
                abc.ABCMeta.register(kind, registered)
        return
    try:
        type.__setattr__(kind, name, value)
    except (TypeError, AttributeError):  # The metaclass is written in C.
        with contextlib.suppress(AttributeError):
            setattr(kind, name, value)


def _fill_class(created: type, members: dict[str, Any]) -> None:
    for name, value in members.items():
        if name == "__init_subclass__":  # It too has run for the subclasses that are to come.
            _subclass_hooks.append((created, value))
        else:
            set_class_attribute(created, name, value)


def finish_classes() -> None:
    while _subclass_hooks:
        created, hook = _subclass_hooks.pop()
        type.__setattr__(created, "__init_subclass__", hook)


def reduce_class(original: Any) -> Reduction:
    members = class_members(original)
    is_ctypes = type(original).__module__ == "_ctypes"
    if is_ctypes and "_Array_" in original.__name__:
        return import_module("operator").mul, (original._type_, original._length_)
    early = _NEEDED_AT_CREATION + (_CTYPES_LAYOUT if is_ctypes else ())
    first = {name: members.pop(name) for name in early if name in members}
    first["__qualname__"] = original.__qualname__
    rest = {
        name: value
        for name, value in members.items()
        if type(value) not in _MADE_BY_TYPE and type(value).__name__ != "CField"
    }
    arguments = type(original), original.__name__, original.__bases__, first
    return with_state(_new_class, arguments, _fill_class, rest)


def update_attributes(target: object, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


def _new_member(enumeration: Any, base: Any, arguments: tuple[Any, ...]) -> object:
    return base.__new__(enumeration, *arguments)


def reduce_enum_member(member: Any) -> Reduction:
    """Pickle would look it up in a class that has no members yet."""
    base = member._member_type_
    arguments = base.__getnewargs__(member) if hasattr(base, "__getnewargs__") else ()
    return with_state(_new_member, (type(member), base, arguments), update_attributes, vars(member))
