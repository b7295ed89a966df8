"""Copies instances attribute by attribute.

A fork runs no pickling hook, such as __getstate__ or __reduce__. So the hooks are used only where
a plain copy would be wrong.
"""

from __future__ import annotations

import functools
import gc
import types
from typing import Any, Container

from forkguard._job.workers.base import c_api, cpython, introspection
from forkguard._job.workers.base.introspection import COLLECTIONS, CONSTANTS, MAPPINGS, VALUES
from forkguard._job.workers.base.packages import is_multiprocessing, package_of
from forkguard._job.workers.pickling import native
from forkguard._job.workers.pickling.reduction import PROTOCOL, CannotCopy, Reduction, with_state
from forkguard._job.workers.process import modules

_REDUCE_HOOKS = ("__reduce__", "__reduce_ex__")
_STATE_HOOKS = ("__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
_ALWAYS_COPYABLE = (bytearray, types.BuiltinFunctionType)
_SEARCH_DEPTH = 6


def can_copy_plainly(kind: type) -> bool:
    base = introspection.native_base(kind)
    is_plain_error = issubclass(base, Exception) and base.__basicsize__ == Exception.__basicsize__
    return kind is not object and (is_plain_error or introspection.is_pure_python(kind))


def _new(kind: Any, base: Any, arguments: tuple[Any, ...], early: dict[str, Any] | None) -> object:
    instance = base.__new__(kind, *arguments)
    if early:
        introspection.set_attributes(instance, early)
    return instance


def _fill(instance: Any, state: tuple[Any, ...]) -> None:
    attributes, slots, items = state
    if attributes is not None:
        try:  # Install the dict itself, because another object may refer to it too.
            object.__setattr__(instance, "__dict__", attributes)
        except (AttributeError, TypeError):
            c_api.instance_dict(instance).update(attributes)
    if slots:
        introspection.set_attributes(instance, slots)
    if items:
        base: Any = introspection.native_base(type(instance))
        if base in MAPPINGS:
            for key, value in items:
                base.__setitem__(instance, key, value)
        elif base is list:
            base.extend(instance, items)
        else:
            members, table = items
            if base is set:
                base.update(instance, members)
            cpython.write_set_table(instance, members, *table)


@introspection.per_class
def _traits(kind: type) -> tuple[Any, dict[str, Any], bool, bool]:
    """Return the native base, the slots, and whether the class defines __del__ and __hash__."""
    has_finalizer = introspection.find_member(kind, "__del__") is not None
    is_hashable = introspection.find_member(kind, "__hash__") is not None
    has_own_hash = is_hashable and bool(introspection.python_definers(kind, ("__hash__",)))
    base, slots = introspection.native_base(kind), introspection.slots_of(kind)
    return base, slots, has_finalizer, has_own_hash


def reduce_plainly(value: Any) -> Reduction:
    kind = type(value)
    base, slots, has_finalizer, has_own_hash = _traits(kind)
    if has_finalizer and any(map(c_api.is_address, introspection.all_attributes(value).values())):
        raise CannotCopy("it holds a native pointer")
    arguments: tuple[Any, ...] = ()
    items: Any = None
    early = None
    if base is set or base is frozenset:
        items = list(base.__iter__(value)), cpython.read_set_table(value)
        arguments = items[:1] if base is frozenset else ()
    elif base in COLLECTIONS:
        items = list(base.items(value) if base in MAPPINGS else base.__iter__(value))
    elif base in VALUES:
        arguments = base.__getnewargs__(value)
    elif issubclass(base, BaseException):
        arguments = value.args
    if has_own_hash:  # In a reference cycle, a set hashes the copy before it is filled.
        attributes = introspection.all_attributes(value)
        early = {name: it for name, it in attributes.items() if type(it) in CONSTANTS}
    in_dict = c_api.instance_dict(value) if kind.__dictoffset__ else None
    state = in_dict, introspection.read_slots(value, slots) if slots else None, items
    return with_state(_new, (kind, base, arguments, early), _fill, state)


def _is_copyable_native(value: Any, trust_libraries: bool) -> bool:
    kind = type(value)
    package = package_of(introspection.native_base(kind).__module__)
    if native.find_reducer(kind) or kind in _ALWAYS_COPYABLE or package == "numpy":
        return True
    if package == "torch" and hasattr(kind, "untyped_storage"):
        return bool(value.device.type == "cpu")
    try:
        is_trusted = trust_libraries or package == "torch" or modules.is_standard(package)
        return is_trusted and bool(value.__reduce_ex__(PROTOCOL))
    except Exception:
        return False


def holds_native_handle(value: object, in_server: Container[int], *, trust_libraries: bool) -> bool:
    """Say whether a few references lead from the value to a native object that cannot be copied.

    Without `trust_libraries`, only Python, NumPy and PyTorch are believed to pickle theirs whole.
    """
    level, seen = [value], set()
    for _ in range(_SEARCH_DEPTH):
        holders = []
        for item in level:
            kind = type(item)
            if kind in CONSTANTS or id(item) in seen or introspection.is_definition(item):
                continue
            seen.add(id(item))
            if introspection.is_pure_python(kind) or kind in (types.MethodType, functools.partial):
                if id(item) not in in_server:
                    holders.append(item)
            elif not _is_copyable_native(item, trust_libraries):
                return True
        level = gc.get_referents(*holders)
    return False


@introspection.per_class
def hook_modules(kind: type) -> set[str]:
    """Return the modules that define the pickling hooks which the class uses."""
    if issubclass(kind, tuple) and not introspection.python_definers(kind, _REDUCE_HOOKS):
        return set()  # A named tuple's __getnewargs__ does what a plain copy does.
    definers = introspection.python_definers(kind, _REDUCE_HOOKS + _STATE_HOOKS)
    return {base.__module__ for base in definers}


def needs_hooks(value: Any, user_modules: Container[str], in_server: Container[int]) -> bool:
    kind = type(value)
    if not can_copy_plainly(kind):
        return True
    # A logger's __reduce__ looks it up by name, and so loses its settings.
    if not hook_modules(kind) or "logging.Logger" in introspection.base_names(kind):
        return False
    libraries = {module for module in hook_modules(kind) if module not in user_modules}
    if any(map(is_multiprocessing, libraries)):
        return True  # These hooks are made for passing a queue or a lock to a worker.
    reducers = introspection.python_definers(kind, _REDUCE_HOOKS) if libraries else ()
    if not issubclass(kind, COLLECTIONS) and any(it.__module__ in libraries for it in reducers):
        return True  # A library's __reduce__ may look up a singleton, which must stay the only one.
    return holds_native_handle(value, in_server, trust_libraries=not libraries)


def attributes_beside_hooks(
    value: Any, user_modules: Container[str], in_server: Container[int]
) -> dict[str, Any]:
    """Return the attributes to copy in addition to what the hooks have pickled."""
    hooks = hook_modules(type(value))
    if not hooks:
        return introspection.all_attributes(value)
    if type(value).__module__ not in user_modules or any(map(is_multiprocessing, hooks)):
        return {}
    # The job's pickle hooks supply the native handles, and the flags that go with them.
    return {
        name: it
        for name, it in introspection.all_attributes(value).items()
        if type(it) is not bool and not holds_native_handle(it, in_server, trust_libraries=True)
    }
