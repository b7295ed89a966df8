"""Pickles as nearly as it can what a fork would give, and puts an Absent where it cannot."""

from __future__ import annotations

import _thread
import array
import copyreg
import enum
import marshal
import mmap
import pickle
import sys
import types
import typing
import weakref
from importlib import import_module
from typing import Any, Callable

from forkguard._job.workers import (
    PACKAGES,
    caches,
    definitions,
    identities,
    instances,
    memory,
    plain_data,
    reducers,
    sets,
    stand_ins,
)
from forkguard._job.workers.absent import (
    MAKE_IT_THERE,
    USE_IT_IN_THE_RANK,
    Absent,
    Answer,
    attribute_of,
    explain,
    unless_it_fails,
)
from forkguard._job.workers.definitions import Reduction, is_importable, names_in, with_state
from forkguard._job.workers.libraries import scope
from forkguard._job.workers.libraries.snapshot import Snapshot
from forkguard._job.workers.reach import Reach

PROTOCOL = 5
_LONG = 100
_RUN_WHILE_UNPICKLING = {"__setstate__", "__new__", "__hash__", "__eq__", "__setitem__"}


def _member(module: str, name: str) -> object:
    return getattr(import_module(module), name) if name else import_module(module)


def _new_type_variable(name: str, constraints: tuple[Any, ...], bound: object) -> object:
    create: Any = typing.TypeVar
    return create(name, *constraints, bound=bound)


def _fill_process_lock(lock: Any, state: dict[str, Any]) -> None:
    vars(lock).update(state)
    lock._make_methods()


def _is_multiprocessings(kind: type) -> bool:
    """Its hooks are made for this, and give the worker the queue or lock as a fork would."""
    return str(kind.__module__).partition(".")[0] in PACKAGES


def _is_logger(kind: type) -> bool:
    """Its reduction looks it up by name, and so loses its settings."""
    return issubclass(kind, getattr(sys.modules.get("logging"), "Logger", ()))


def _name_in(module: str, value: object) -> str | None:
    members = getattr(sys.modules.get(module), "__dict__", {})
    return next((name for name, member in list(members.items()) if member is value), None)


class _Reduced:
    """Stands for an object whose class pickle handles without asking reducer_override()."""

    def __init__(self, original: object, reduction: Reduction) -> None:
        self.original = original  # Keeps its id taken.
        self.reduction = reduction


class Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, snapshot: Snapshot) -> None:
        super().__init__(file)
        self._objects = snapshot.objects

    def persistent_load(self, reference: Any) -> object:
        return self._objects[reference] if type(reference) is int else reference


class Pickler(pickle.Pickler):
    def __init__(self, file: Any, snapshot: Snapshot, *, is_hash_shared: bool) -> None:
        super().__init__(file, PROTOCOL)
        self.reach = Reach(snapshot.own)
        self.memory = memory.Memory()
        self.copied: set[int] = set()
        self.keyed_by_id: dict[int, Any] = {}
        self.has_connection = False
        self.is_lenient = False  # An object that cannot be rebuilt then does not stop the worker.
        self._snapshot = snapshot
        self._numbers, self._named = snapshot.numbers, snapshot.named
        self._own = snapshot.own
        self._is_hash_shared = is_hash_shared
        self._reduced: dict[int, _Reduced] = {}
        self._shortcuts: dict[int, Callable[[Any], Reduction]] = {}  # By the id of a class.
        self._run_early: set[int] = set()
        self._registered: dict[type, Any] = dict(copyreg.dispatch_table)
        for package in PACKAGES:
            if reduction := sys.modules.get(f"{package}.reduction"):
                self._registered.update(reduction.ForkingPickler._extra_reducers)

    def persistent_id(self, value: Any) -> object:
        """An object that the server has too goes by its number, and stays that object.

        This runs for every object, and is the only hook for those of pickle's own classes.
        """
        kind = type(value)
        if kind is str or kind is int or kind is float or kind is tuple:
            return None
        key = id(value)
        if key in self._numbers:
            return self._numbers[key]
        if kind is dict or kind is set:
            if identities.has_ids(value):
                self.keyed_by_id[key] = value
        elif kind is bytearray or kind is array.array:
            self.memory.note_growable(value)
        is_long = (kind is list or kind is dict) and len(value) > _LONG
        if is_long or key in self._named or kind in (set, frozenset, pickle.PickleBuffer):
            if key not in self._reduced:
                self._reduced[key] = _Reduced(value, self._reduce_ahead(value, kind))
            return self._reduced[key] if self._reduced[key].reduction else None
        return None

    def _reduce_ahead(self, value: Any, kind: type) -> Reduction:
        """Return () to leave it to pickle."""
        if place := self._named.get(id(value)):
            self.reach.note_exposed(*place)
            return _member, place
        if kind is pickle.PickleBuffer:
            return self.memory.reduce_view(value.raw())
        if kind is list or kind is dict:
            return (marshal.loads, (marshal.dumps(value),)) if plain_data.is_plain(value) else ()
        if len(value) < 2 or (self._is_hash_shared and sets.survives_pickling(value)):
            return ()
        return sets.reduce_set(value)

    def is_in_worker(self, value: object) -> bool:
        return (
            id(value) in self.copied or id(value) in self._numbers or self._is_library_name(value)
        )

    def reducer_override(self, value: Any) -> Any:
        try:
            return self._reduce(value)
        except RecursionError:
            raise
        except Exception as error:
            return self._absent(value, str(error).rstrip(".") or repr(error), MAKE_IT_THERE)

    def _absent(self, value: object, why: str, remedy: str) -> Reduction:
        kind = type(value)
        what = f"a {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")
        names = (
            f"{module}.{name} ({what})"
            for module, namespace in self._own.items()
            for name, member in list(namespace.items())
            if member is value
        )
        self.copied.discard(id(value))
        known = stand_ins.known_of(value)
        if value is sys.stdout or value is sys.stderr:  # Every worker flushes them as it ends.
            known["flush"] = Answer(None)
        if self._is_library_name(kind) or kind.__module__ in self._own:
            known["__class__"] = kind
        return Absent, (explain(next(names, what), why, remedy), known)

    def _reduce(self, value: Any) -> Any:
        kind = type(value)
        if kind is _Reduced:
            return value.reduction
        if kind is types.FunctionType:
            return self._reduce_function(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        self.copied.add(id(value))
        if id(kind) in self._shortcuts:
            return self._shortcuts[id(kind)](value)
        if kind in reducers.BY_TYPE:
            return reducers.BY_TYPE[kind](value)
        if issubclass(kind, types.ModuleType):
            return self._reduce_module(value)
        if kind is types.MethodType or kind is types.BuiltinFunctionType:
            return self._reduce_method(value)
        if stand_ins.belongs_to_fabric(kind):
            return self._absent(value, stand_ins.WHY, USE_IT_IN_THE_RANK)
        reduction = self._reduce_special(value, kind) or self._reduce_instance(value, kind)
        if not isinstance(reduction, str):
            self._run_early.add(id(reduction[0]))
            return reduction
        if pickle.whichmodule(value, reduction) in self._own:  # type: ignore[attr-defined]
            raise TypeError("it can be pickled by name only")
        pickle.dumps(value, PROTOCOL)  # Fails now, if it is not found under that name.
        return reduction

    def _are_own(self, classes: list[type]) -> bool:
        return all(kind.__module__ in self._own for kind in classes)

    def _needs_its_hooks(self, value: Any, kind: type) -> bool:
        """A fork runs no pickling hook. They are for what a plain copy would get wrong."""
        definers = instances.hook_definers(kind)
        if not definers or _is_logger(kind):
            return False
        if not (instances.is_collection(kind) or self._are_own(instances.reducer_definers(kind))):
            return True  # It may look up the one object that equals this one.
        if any(map(_is_multiprocessings, definers)):
            return True
        return reducers.holds_native(value, self._numbers, if_picklable=not self._are_own(definers))

    def _left_out_by_hooks(self, value: Any, kind: type) -> dict[str, Any]:
        definers = instances.hook_definers(kind)
        is_multiprocessings = any(map(_is_multiprocessings, definers))
        if definers and (kind.__module__ not in self._own or is_multiprocessings):
            return {}
        attributes = instances.all_attributes(value)
        if not definers:
            return attributes
        # The hooks see to the native handles, and to the flags that say whether those are open.
        return {
            name: member
            for name, member in attributes.items()
            if type(member) is not bool
            and not reducers.holds_native(member, self._numbers, if_picklable=False)
        }

    def _reduce_instance(self, value: Any, kind: type) -> Any:
        if registered := self._registered.get(kind):
            return registered(value)
        is_pure_python = instances.is_pure_python(kind) or instances.is_plain_exception(kind)
        if is_pure_python and kind is not object and not self._needs_its_hooks(value, kind):
            if not instances.hook_definers(kind):
                self._shortcuts[id(kind)] = instances.reduce_directly
            return instances.reduce_directly(value)
        reduction = value.__reduce_ex__(PROTOCOL)
        reduction = instances.completed(value, reduction, self._left_out_by_hooks(value, kind))
        if self.is_lenient and not isinstance(reduction, str):
            return unless_it_fails(kind, reduction, instances.set_state)
        return reduction

    def _is_library_name(self, value: Any) -> bool:
        """Say whether the worker finds the same definition under its name."""
        if id(value) in self._numbers:
            return True
        module = getattr(value, "__module__", None)
        if module in self._own or not hasattr(value, "__qualname__") or not is_importable(value):
            return False
        # If the server has the module and not this, the job has put it there.
        is_watched = id(sys.modules[module]) in self._numbers and not scope.is_per_process(module)  # type: ignore[index]
        is_native = isinstance(value, type) and instances.native_base(value) is value
        return is_native or not is_watched

    def _reduce_module(self, module: types.ModuleType) -> Reduction:
        name = module.__name__
        if sys.modules.get(name) is not module:
            if not hasattr(module, "__file__") or "." in name:
                parent, _, last = name.rpartition(".")
                if getattr(sys.modules.get(parent), last, None) is module:
                    return _member, (parent, last)
            members = {key: it for key, it in vars(module).items() if key != "__builtins__"}
            return with_state(types.ModuleType, (name,), definitions.update_attributes, members)
        return import_module, (name,)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if self._is_library_name(function):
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
            elif stand_ins.covers(home or ""):
                return self._absent(function, stand_ins.WHY, USE_IT_IN_THE_RANK)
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
            return NotImplemented
        if stand_ins.belongs_to_fabric(kind):
            return self._absent(kind, stand_ins.WHY, USE_IT_IN_THE_RANK)
        if kind.__module__ not in self._own and instances.native_base(kind) is kind:
            for module in ("types", kind.__module__):
                if name := _name_in(module, kind):
                    return _member, (module, name)
        if issubclass(kind, type) and kind.__module__ == "_ctypes":
            for name in ("Structure", "Union", "Array", "_SimpleCData", "_Pointer", "_CFuncPtr"):
                if type(base := _member("ctypes", name)) is kind:
                    return type, (base,)
        if not instances.is_heap_type(kind):
            raise TypeError(f"the native class {kind.__qualname__} cannot be imported")
        self.copied.add(id(kind))
        return definitions.reduce_class(kind)

    def _reduce_method(self, method: Any) -> Any:
        owner = method.__self__
        if type(method) is types.MethodType:
            return types.MethodType, (method.__func__, owner)
        # The job may have replaced it under its name, which the worker looks up before that.
        if isinstance(owner, types.ModuleType) and sys.modules.get(owner.__name__) is owner:
            return _member, (owner.__name__, method.__name__)
        if owner is None or isinstance(owner, types.ModuleType):
            pickle.dumps(method, PROTOCOL)
            return NotImplemented
        return attribute_of, (owner, method.__name__)

    def _reduce_special(self, value: Any, kind: type) -> Any:
        module = kind.__module__
        package, _, part = str(module).partition(".")
        if package in PACKAGES:
            self.has_connection |= part == "connection"
        if instances.member_of(kind, "_make_methods") and "_semlock" in vars(value):
            return self._reduce_process_lock(value)
        if package == "_pytest" and kind.__name__ == "AssertionRewritingHook":
            return type(None), ()  # A test module's loader, which holds pytest's whole session.
        if package == "_pytest" and kind.__name__ == "Config":
            return self._absent(value, "it holds pytest's whole session", USE_IT_IN_THE_RANK)
        if scope.is_host(module) and hasattr(kind, "run_cell"):
            return self._absent(value, "it holds the notebook's whole session", USE_IT_IN_THE_RANK)
        if scope.is_host(module) and (value is sys.stdout or value is sys.stderr):
            return _member, ("sys", "__stdout__" if value is sys.stdout else "__stderr__")
        if kind is caches.CachedFunction:
            return caches.reduce_cached(value)
        if issubclass(kind, weakref.ref):
            return reducers.reduce_weak_reference(value)
        if issubclass(kind, _thread._local) and package not in PACKAGES:
            return reducers.reduce_local(value)
        if kind is typing.TypeVar and value.__module__ != "typing":
            return _new_type_variable, (value.__name__, value.__constraints__, value.__bound__)
        if issubclass(kind, enum.Enum) and not self._is_library_name(kind):
            return definitions.reduce_enum_member(value)
        return self._reduce_buffer(value, kind)

    def _reduce_buffer(self, value: Any, kind: type) -> Any:
        loaded: dict[str, Any] = sys.modules
        if kind is mmap.mmap:
            return self.memory.reduce_mmap(value)
        if kind is memoryview:
            return self.memory.reduce_view(value)
        if issubclass(kind, memory.C_DATA):
            reduction = self.memory.reduce_c_data(value)
        elif issubclass(kind, getattr(loaded.get("numpy"), "ndarray", ())):
            if kind is loaded["numpy"].ndarray:
                self._shortcuts[id(kind)] = self.memory.reduce_array
            reduction = self.memory.reduce_array(value)
        elif hasattr(loaded.get("torch"), "is_storage"):
            return self.memory.reduce_torch(value, loaded["torch"])
        else:
            return None
        return instances.completed(value, reduction, instances.all_attributes(value))

    def _reduce_process_lock(self, lock: Any) -> Reduction | None:
        if lock._semlock.name is not None:
            return None
        if not hasattr(lock._semlock, "descriptor"):
            remedy = 'Call forkguard.install(workers="server") before it is made'
            return self._absent(lock, "it is older than the server's hooks", remedy)
        state = {name: it for name, it in vars(lock).items() if name not in ("acquire", "release")}
        return with_state(object.__new__, (type(lock),), _fill_process_lock, state)
