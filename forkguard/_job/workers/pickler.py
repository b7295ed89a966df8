"""Pickles as nearly as it can what a fork would give, and puts an Absent where it cannot."""

from __future__ import annotations

import copyreg
import enum
import functools
import mmap
import os
import pickle
import sys
import types
import typing
from importlib import import_module
from typing import Any, Callable

from forkguard._job.imports import starts_fabric
from forkguard._job.workers import PACKAGES, definitions, instances, memory, reducers, stand_ins
from forkguard._job.workers.absent import (
    MAKE_IT_THERE,
    USE_IT_IN_THE_RANK,
    Absent,
    attribute_of,
    explain,
)
from forkguard._job.workers.definitions import Reduction, is_importable, names_in, with_state
from forkguard._job.workers.reach import Reach

PROTOCOL = 5
_HEAP_TYPE = 1 << 9
_CACHED_FUNCTION = type(functools.lru_cache(None)(len))
_RUN_WHILE_UNPICKLING = {"__setstate__", "__new__", "__hash__", "__eq__", "__setitem__"}


def _member(module: str, name: str) -> object:
    return getattr(import_module(module), name)


def _new_type_variable(name: str, constraints: tuple[Any, ...], bound: object) -> object:
    create: Any = typing.TypeVar
    return create(name, *constraints, bound=bound)


def _fill_process_lock(lock: Any, state: dict[str, Any]) -> None:
    vars(lock).update(state)
    lock._make_methods()


def _name_in(module: str, value: object) -> str | None:
    members = getattr(sys.modules.get(module), "__dict__", {})
    return next((name for name, member in list(members.items()) if member is value), None)


class Pickler(pickle.Pickler):
    def __init__(self, file: Any, own: dict[str, Any], take_buffer: Callable[[Any], bool]) -> None:
        super().__init__(file, PROTOCOL, buffer_callback=take_buffer)
        self.reach = Reach(own)
        self.modules: set[str] = set()
        self.copied: set[int] = set()
        self.has_connection = False
        self._own = own
        self._run_early: set[int] = set()
        self._registered: dict[type, Any] = dict(copyreg.dispatch_table)
        for package in PACKAGES:
            if reduction := sys.modules.get(f"{package}.reduction"):
                self._registered.update(reduction.ForkingPickler._extra_reducers)
        self._singletons = {
            id(sys.__stdin__): ("sys", "stdin"),
            id(sys.__stdout__): ("sys", "__stdout__"),
            id(sys.__stderr__): ("sys", "__stderr__"),
            id(os.environ): ("os", "environ"),
        }

    def reducer_override(self, value: Any) -> Any:
        try:
            return self._reduce(value)
        except RecursionError:
            raise
        except Exception as error:
            return self._absent(value, str(error).rstrip(".") or repr(error), MAKE_IT_THERE)

    def _absent(self, value: object, why: str, remedy: str, known: object = None) -> Reduction:
        what = f"a {type(value).__module__}.{type(value).__qualname__}".replace("builtins.", "")
        for module, namespace in self._own.items():
            for name, member in list(namespace.items()):
                if member is value:
                    return Absent, (explain(f"{module}.{name} ({what})", why, remedy), known)
        return Absent, (explain(what, why, remedy), known)

    def _reduce(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return self._reduce_function(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if id(value) in self._singletons:
            return _member, self._singletons[id(value)]
        if kind in reducers.BY_TYPE:
            return reducers.BY_TYPE[kind](value)
        if issubclass(kind, types.ModuleType):
            return self._reduce_module(value)
        if kind is types.MethodType or kind is types.BuiltinFunctionType:
            return self._reduce_method(value)
        if stand_ins.belongs_to_fabric(kind):
            return self._absent(value, stand_ins.WHY, USE_IT_IN_THE_RANK, stand_ins.known_of(value))
        reduction = self._reduce_special(value, kind) or self._reduce_as_pickle_does(value, kind)
        if not isinstance(reduction, str):
            self._run_early.add(id(reduction[0]))
            return reduction
        module = pickle.whichmodule(value, reduction)  # type: ignore[attr-defined]
        if module in self._own:
            raise TypeError("it can be pickled by name only")
        pickle.dumps(value, PROTOCOL)  # Fails now, if it is not found under that name.
        self.modules.add(module)
        return reduction

    def _reduce_as_pickle_does(self, value: Any, kind: type) -> Any:
        registered = self._registered.get(kind)
        if registered:
            return registered(value)
        return instances.reduce_mapping(value) or instances.with_direct_state(
            kind, value.__reduce_ex__(PROTOCOL)
        )

    def _is_library_name(self, value: Any) -> bool:
        return getattr(value, "__module__", None) not in self._own and is_importable(value)

    def _reduce_module(self, module: types.ModuleType) -> Reduction:
        name = module.__name__
        if sys.modules.get(name) is not module:
            if not hasattr(module, "__file__") or "." in name:
                parent, _, last = name.rpartition(".")
                if getattr(sys.modules.get(parent), last, None) is module:
                    return _member, (parent, last)
            members = {key: it for key, it in vars(module).items() if key != "__builtins__"}
            return with_state(types.ModuleType, (name,), definitions.update_attributes, members)
        if name == "__main__":
            self.reach.note_main_exposed()
        self.modules.add(name)
        return import_module, (name,)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if self._is_library_name(function):
            self.modules.add(function.__module__)
            return NotImplemented
        self.copied.add(id(function))
        namespace = function.__globals__
        home = self.reach.home_of(function)
        brings_globals = function.__name__ in _RUN_WHILE_UNPICKLING or (
            id(function) in self._run_early
        )
        if home:
            self.reach.note_function(function, home)
        else:
            home = namespace.get("__name__")
            if getattr(sys.modules.get(home or ""), "__dict__", None) is not namespace:
                home = None
            elif starts_fabric(home or ""):
                return self._absent(function, stand_ins.WHY, USE_IT_IN_THE_RANK)
            self.modules.add(home or "builtins")
            brings_globals = home is None
        brought = {}
        if brings_globals:
            code = function.__code__
            names = definitions.globals_in(code) if home else names_in(code)
            brought = {name: namespace[name] for name in names if name in namespace}
            brought.pop("__builtins__", None)
            self._run_early.update(map(id, brought.values()))
        return definitions.reduce_function(function, home, brought)

    def _reduce_class(self, kind: type) -> Any:
        if self._is_library_name(kind):
            self.modules.add(kind.__module__)
            return NotImplemented
        if stand_ins.belongs_to_fabric(kind):
            return self._absent(kind, stand_ins.WHY, USE_IT_IN_THE_RANK)
        if kind.__module__ not in self._own:
            for module in ("types", kind.__module__):
                if name := _name_in(module, kind):
                    return _member, (module, name)
        if issubclass(kind, type) and kind.__module__ == "_ctypes":
            for name in ("Structure", "Union", "Array", "_SimpleCData", "_Pointer", "_CFuncPtr"):
                if type(base := _member("ctypes", name)) is kind:
                    return type, (base,)
        if not kind.__flags__ & _HEAP_TYPE:
            raise TypeError(f"the native class {kind.__qualname__} cannot be imported")
        self.copied.add(id(kind))
        return definitions.reduce_class(kind)

    def _reduce_method(self, method: Any) -> Any:
        owner = method.__self__
        if owner is None or isinstance(owner, types.ModuleType):
            pickle.dumps(method, PROTOCOL)
            return NotImplemented
        # `from random import random` must go on using the module's own generator.
        module, name = type(owner).__module__, getattr(method, "__name__", "")
        if module not in self._own and getattr(sys.modules.get(module), name, None) is method:
            return _member, (module, name)
        function = getattr(method, "__func__", None)
        if type(function) is types.FunctionType and self.reach.home_of(function):
            return types.MethodType, (function, owner)
        return attribute_of, (owner, name)

    def _reduce_special(self, value: Any, kind: type) -> Any:
        module = kind.__module__
        package, _, part = str(module).partition(".")
        if package in PACKAGES:
            self.has_connection |= part == "connection"
        if hasattr(kind, "_make_methods") and hasattr(value, "_semlock"):
            return self._reduce_process_lock(value)
        if package == "_pytest" and kind.__name__ == "AssertionRewritingHook":
            return type(None), ()  # A test module's loader, which holds pytest's whole session.
        if package == "_pytest" and kind.__name__ == "Config":
            return self._absent(value, "it holds pytest's whole session", USE_IT_IN_THE_RANK)
        if kind is mmap.mmap:
            return memory.reduce_mmap(value)
        if kind is _CACHED_FUNCTION and not self._is_library_name(value):
            return definitions.reduce_cached(value)
        if kind is typing.TypeVar and value.__module__ != "typing":
            return _new_type_variable, (value.__name__, value.__constraints__, value.__bound__)
        if isinstance(value, enum.Enum) and not self._is_library_name(kind):
            return definitions.reduce_enum_member(value)
        if module == "dataclasses" and (name := _name_in(module, value)):
            return _member, (module, name)  # Its markers are compared by identity.
        loaded: dict[str, Any] = sys.modules
        if "logging" in loaded and isinstance(value, loaded["logging"].Logger):
            return loaded["logging"].getLogger, (value.name if value.parent else None,)
        if "numpy" in loaded and isinstance(value, loaded["numpy"].ndarray):
            return memory.reduce_array(value)
        if "torch" in loaded:
            return memory.reduce_torch(value, loaded["torch"])
        return None

    def _reduce_process_lock(self, lock: Any) -> Reduction | None:
        if lock._semlock.name is not None:
            return None
        if not hasattr(lock._semlock, "descriptor"):
            remedy = 'Call forkguard.install(workers="server") before it is made'
            return self._absent(lock, "it is older than the server's hooks", remedy)
        state = {name: it for name, it in vars(lock).items() if name not in ("acquire", "release")}
        return with_state(object.__new__, (type(lock),), _fill_process_lock, state)
