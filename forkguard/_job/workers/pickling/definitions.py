"""Copies functions and classes by value, so that no user module has to run again in a worker.

A copied function keeps its module's namespace as its globals, so `global` works as after a fork.
"""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import abc
import builtins
import contextlib
import operator
import sys
import types
from importlib import import_module
from typing import Any

from forkguard._job.workers.pickling.reduction import Reduction, defer, with_state

ABC_REGISTRY = "_abc_impl"

_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"),
    "__dict__",
    "__annotate__" if sys.version_info >= (3, 14) else "__annotations__",
)
_NEEDED_AT_CREATION = ("__module__", "__doc__", "__slots__", "__orig_bases__")
_CTYPES_LAYOUT = ("_pack_", "_type_", "_length_", "_fields_")
_GENERATED_DESCRIPTORS = ("member_descriptor", "getset_descriptor", "CField")


def _new_function(code: types.CodeType, module: str | None, closure: Any) -> types.FunctionType:
    namespace = vars(import_module(module)) if module else {"__builtins__": builtins}
    return types.FunctionType(code, namespace, None, None, closure)


def _fill_function(function: types.FunctionType, state: tuple[dict[str, Any], ...]) -> None:
    attributes, global_values = state
    for name, value in attributes.items():
        setattr(function, name, value)
    function.__globals__.update(global_values)


def reduce_function(function: Any, module: str | None, global_values: dict[str, Any]) -> Reduction:
    """Without a module, the copy gets globals of its own."""
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    arguments = function.__code__, module, function.__closure__
    return with_state(_new_function, arguments, _fill_function, (attributes, global_values))


def registered_subclasses(abstract: Any) -> frozenset[type]:
    """Return the classes that were passed to an abstract class's register()."""
    classes = (reference() for reference in _abc._get_dump(abstract)[0])
    return frozenset(kind for kind in classes if kind is not None)


def class_members(kind: type) -> dict[str, Any]:
    members = dict(type.__dict__["__dict__"].__get__(kind))
    members.pop("__slotnames__", None)  # A cache that pickle writes.
    if ABC_REGISTRY in members and issubclass(type(kind), abc.ABCMeta):
        members[ABC_REGISTRY] = registered_subclasses(kind)
    return members


def set_class_member(kind: Any, name: str, value: Any) -> None:
    if name == ABC_REGISTRY:
        for registered in value:
            if issubclass(type(registered), type):  # Otherwise it is a placeholder.
                abc.ABCMeta.register(kind, registered)
        return
    try:
        type.__setattr__(kind, name, value)
    except (TypeError, AttributeError):  # The metaclass is written in C.
        with contextlib.suppress(AttributeError):
            setattr(kind, name, value)


def _new_class(meta: Any, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
    """Bypass a metaclass that is written in Python: it has run in the rank already."""
    if meta.__module__ == "_ctypes":
        return meta(name, bases, members)
    try:
        created: type = type.__new__(meta, name, bases, members)
    except TypeError:  # The metaclass is written in C.
        return meta(name, bases, members)
    if isinstance(created, abc.ABCMeta):
        _abc._abc_init(created)
    return created


def _fill_class(created: type, members: dict[str, Any]) -> None:
    for name, value in members.items():
        if name == "__init_subclass__":  # It must not run again for the copies of subclasses.
            defer(created.__qualname__, set_class_member, created, name, value)
        else:
            set_class_member(created, name, value)


def reduce_class(original: Any) -> Reduction:
    members = class_members(original)
    is_ctypes = type(original).__module__ == "_ctypes"
    if is_ctypes and "_Array_" in original.__name__:
        return operator.mul, (original._type_, original._length_)
    early = _NEEDED_AT_CREATION + (_CTYPES_LAYOUT if is_ctypes else ())
    first = {name: members.pop(name) for name in early if name in members}
    first["__qualname__"] = original.__qualname__
    rest = {n: it for n, it in members.items() if type(it).__name__ not in _GENERATED_DESCRIPTORS}
    arguments = type(original), original.__name__, original.__bases__, first
    return with_state(_new_class, arguments, _fill_class, rest)
