"""Pickles as nearly as it can what a fork would give, and a placeholder where it cannot."""

from __future__ import annotations

import array
import copyreg
import enum
import functools
import operator
import pickle
import sys
import types
from importlib import import_module
from typing import Any, Mapping

from forkguard._job.workers.base import introspection, packages, placeholder
from forkguard._job.workers.base.placeholder import USE_IN_RANK, Constant, Placeholder
from forkguard._job.workers.pickling import (
    buffers,
    definitions,
    id_keys,
    instances,
    native,
    plain_data,
    reduction,
    sets,
)
from forkguard._job.workers.pickling.memory import MemoryWriter
from forkguard._job.workers.pickling.reachable_globals import ReachableGlobals, globals_in, names_in
from forkguard._job.workers.pickling.reduction import PROTOCOL, CannotCopy, Reducer, Reduction
from forkguard._job.workers.process import fabric_stubs, per_process
from forkguard._job.workers.process.modules import ModuleTracker, namespace

_MANY_ITEMS = 100
_CALLED_BY_UNPICKLER = {"__setstate__", "__new__", "__hash__", "__eq__", "__setitem__"}
_CTYPES_BASES = ("Structure", "Union", "Array", "_SimpleCData", "_Pointer", "_CFuncPtr")


def _look_up(module: str, name: str) -> Any:
    return getattr(import_module(module), name) if name else import_module(module)


def _is_importable(value: Any) -> bool:
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


def _reduce_module(module: types.ModuleType) -> Reduction:
    name = module.__name__
    if sys.modules.get(name) is module:
        return import_module, (name,)
    parent, _, last = name.rpartition(".")
    if parent and getattr(sys.modules.get(parent), last, None) is module:
        return _look_up, (parent, last)
    members = {key: it for key, it in vars(module).items() if key != "__builtins__"}
    return reduction.with_attributes((types.ModuleType, (name,)), members)


def _reduce_method(method: Any) -> Any:
    owner = method.__self__
    if type(method) is types.MethodType:
        return types.MethodType, (method.__func__, owner)
    # Pickle refuses a native function that the job has patched. A worker finds it before patching.
    if isinstance(owner, types.ModuleType) and sys.modules.get(owner.__name__) is owner:
        return _look_up, (owner.__name__, method.__name__)
    if owner is None or isinstance(owner, types.ModuleType):
        pickle.dumps(method, PROTOCOL)  # Raises now if it cannot be found by its name.
        return NotImplemented
    return placeholder.get_method, (owner, method.__name__)


def _reduce_runner_object(value: Any) -> Reduction | None:
    """Keep the session of a test runner or a notebook out of the worker."""
    kind = type(value)
    if not per_process.is_runner_class(kind):
        return None
    if not per_process.SESSION_CLASSES.isdisjoint(introspection.base_names(kind)):
        raise CannotCopy("it holds the whole session of the test run or notebook", USE_IN_RANK)
    if value is sys.stdout or value is sys.stderr:
        return _look_up, ("sys", "__stdout__" if value is sys.stdout else "__stderr__")
    if any(value is finder for finder in sys.meta_path):  # Such as pytest's assertion rewriter.
        return functools.partial(types.SimpleNamespace, find_spec=Constant(None)), ()
    return None


class _Reduced:
    """Wraps a list, dict or set, for which pickle never calls reducer_override()."""

    def __init__(self, original: object, reduced: Reduction | None) -> None:
        self.original = original  # Keeps its id() from being reused.
        self.reduction = reduced


class Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, server_objects: Mapping[int, object]) -> None:
        super().__init__(file)
        self._server_objects = server_objects

    def persistent_load(self, reference: Any) -> object:
        return self._server_objects[reference] if type(reference) is int else reference


class Pickler(pickle.Pickler):
    def __init__(self, file: Any, modules: ModuleTracker, numbers: Mapping[int, int]) -> None:
        """`numbers` has the objects that the server has too, by id(). They are not copied."""
        super().__init__(file, PROTOCOL)
        self.globals = ReachableGlobals(modules.user)
        self.memory = MemoryWriter()
        self.copied: set[int] = set()
        self.keyed_by_id: dict[int, Any] = {}
        self.has_connection = False
        self.has_same_hash_seed = False
        self.tolerates_rebuild_errors = False
        self._numbers, self._named, self._user = numbers, modules.named, modules.user
        self._reduced: dict[int, _Reduced] = {}
        self._reducers: dict[int, Reducer] = {}  # By the id() of a class.
        self._called_early: set[int] = set()  # Functions that run before the globals are set.
        self._registered: dict[type, Any] = dict(copyreg.dispatch_table)
        for module in packages.multiprocessing_modules("reduction"):
            self._registered.update(module.ForkingPickler._extra_reducers)

    def persistent_id(self, value: Any) -> object:
        """Runs for every object, and is the only hook for the classes that pickle knows itself."""
        kind = type(value)
        if kind is str or kind is int or kind is float or kind is tuple:
            return None
        key = id(value)
        if key in self._numbers:
            return self._numbers[key]
        if kind is dict or kind is set:
            if id_keys.has_id_keys(value):
                self.keyed_by_id[key] = value
        elif kind is bytearray or kind is array.array:
            self.memory.resizable[key] = value
        is_long = (kind is list or kind is dict) and len(value) > _MANY_ITEMS
        if is_long or key in self._named or kind in (set, frozenset, pickle.PickleBuffer):
            if key not in self._reduced:
                self._reduced[key] = _Reduced(value, self._reduce_builtin(value, kind))
            return self._reduced[key] if self._reduced[key].reduction else None
        return None

    def _reduce_builtin(self, value: Any, kind: type) -> Reduction | None:
        if place := self._named.get(id(value)):
            self.globals.add_reference(*place)
            return _look_up, place
        if kind is pickle.PickleBuffer:
            return buffers.reduce_view(value.raw(), self.memory)
        if kind is list or kind is dict:
            return plain_data.reduce(value)
        return sets.reduce_set(value, self.has_same_hash_seed) if len(value) > 1 else None

    def is_in_worker(self, value: object) -> bool:
        return id(value) in self.copied or self._is_in_server(value)

    def _is_in_server(self, value: Any) -> bool:
        """Say whether the worker finds this very object, by its number or by its name."""
        if id(value) in self._numbers:
            return True
        module: Any = getattr(value, "__module__", None)
        if module in self._user or not hasattr(value, "__qualname__") or not _is_importable(value):
            return False
        # If the snapshot has the module but not this definition, the job has put it there.
        is_in_snapshot = id(sys.modules[module]) in self._numbers
        is_native = isinstance(value, type) and introspection.native_base(value) is value
        return is_native or not is_in_snapshot or per_process.includes(module)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        try:
            if id(kind) not in self._reducers:
                self._reducers[id(kind)] = self._choose_reducer(kind)
            reduced = self._reducers[id(kind)](value)
        except RecursionError:
            raise
        except Exception as error:
            return self._reduce_to_placeholder(value, error)
        self.copied.add(id(value))
        return reduced

    def _reduce_to_placeholder(self, value: object, error: Exception) -> Reduction:
        kind = type(value)
        what = f"a {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")
        names = (
            f"{module}.{name} ({what})"
            for module, members in self._user.items()
            for name, member in list(members.items())
            if member is value
        )
        why = str(error).rstrip(".") or repr(error)
        remedy = error.remedy if isinstance(error, CannotCopy) else placeholder.CREATE_IN_WORKER
        known = fabric_stubs.known_attributes(value)
        if value is sys.stdout or value is sys.stderr:  # Every worker flushes them as it exits.
            known["flush"] = Constant(None)
        if self._is_in_server(kind) or kind.__module__ in self._user:
            known["__class__"] = kind
        return Placeholder, (placeholder.explain(next(names, what), why, remedy), known)

    def _choose_reducer(self, kind: type) -> Reducer:
        package, _, submodule = str(kind.__module__).partition(".")
        self.has_connection |= packages.is_multiprocessing(package) and submodule == "connection"
        if kind is _Reduced:
            return operator.attrgetter("reduction")
        if kind is types.FunctionType:
            return self._reduce_function
        if issubclass(kind, (types.MethodType, types.BuiltinFunctionType)):
            return _reduce_method
        if issubclass(kind, type):
            return self._reduce_class
        if issubclass(kind, types.ModuleType):
            return _reduce_module
        if fabric_stubs.is_stubbed_class(kind):
            raise CannotCopy(fabric_stubs.WHY, USE_IN_RANK)
        if reducer := native.find_reducer(kind):
            return reducer
        if issubclass(kind, enum.Enum) and not self._is_in_server(kind):
            return instances.reduce_plainly  # Pickle would look it up before its class is filled.
        # Shortcuts past _reduce_instance(), for what a dataset holds by the million.
        if (package, kind.__name__) == ("numpy", "ndarray"):
            return functools.partial(buffers.reduce_array, memory=self.memory)
        has_hooks = instances.hook_modules(kind) or kind in self._registered
        if has_hooks or per_process.is_runner_class(kind) or not instances.can_copy_plainly(kind):
            return self._reduce_instance
        return instances.reduce_plainly

    def _reduce_instance(self, value: Any) -> Any:
        reduced = (
            _reduce_runner_object(value)
            or native.reduce_process_lock(value)
            or buffers.reduce(value, self.memory)
            or self._registered.get(type(value), self._reduce_by_hooks)(value)
        )
        if not isinstance(reduced, str):
            self._called_early.add(id(reduced[0]))
        elif pickle.whichmodule(value, reduced) in self._user:  # type: ignore[attr-defined]
            raise CannotCopy("it can be pickled by name only")
        else:
            pickle.dumps(value, PROTOCOL)  # Raises now if it cannot be found by its name.
        return reduced

    def _reduce_by_hooks(self, value: Any) -> Any:
        kind = type(value)
        if not instances.needs_hooks(value, self._user, self._numbers):
            return instances.reduce_plainly(value)
        reduced = value.__reduce_ex__(PROTOCOL)
        if isinstance(reduced, str):
            return reduced
        self._called_early.add(id(reduced[0]))
        attributes = instances.attributes_beside_hooks(value, self._user, self._numbers)
        reduced = reduction.with_attributes(reduced, attributes)
        return reduction.or_placeholder(reduced, kind) if self.tolerates_rebuild_errors else reduced

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if self._is_in_server(function):
            return NotImplemented
        code, values = function.__code__, function.__globals__
        names: frozenset[str] = frozenset()  # The globals that go with the function.
        if module := self.globals.module_of(function):
            self.globals.add_code(code, module)
            if function.__name__ in _CALLED_BY_UNPICKLER or id(function) in self._called_early:
                names = globals_in(code)
        elif namespace(sys.modules.get(module := values.get("__name__", ""))) is not values:
            module, names = None, names_in(code)  # It was made by exec(), in no module.
        elif fabric_stubs.is_stubbed(module):
            raise CannotCopy(fabric_stubs.WHY, USE_IN_RANK)
        needed = {name: values[name] for name in names if name in values and name != "__builtins__"}
        self._called_early.update(map(id, needed.values()))
        return definitions.reduce_function(function, module, needed)

    def _reduce_class(self, kind: type) -> Any:
        if self._is_in_server(kind):
            return NotImplemented
        if fabric_stubs.is_stubbed_class(kind):
            raise CannotCopy(fabric_stubs.WHY, USE_IN_RANK)
        if kind.__module__ not in self._user and introspection.native_base(kind) is kind:
            for module in ("types", kind.__module__):  # It may be there under another name.
                for name, member in list(namespace(sys.modules.get(module)).items()):
                    if member is kind:
                        return _look_up, (module, name)
        if issubclass(kind, type) and kind.__module__ == "_ctypes":  # Its metaclasses have no name.
            for name in _CTYPES_BASES:
                if type(base := _look_up("ctypes", name)) is kind:
                    return type, (base,)
        if not introspection.is_heap_type(kind):
            raise CannotCopy(f"the native class {kind.__qualname__} cannot be imported")
        return definitions.reduce_class(kind)
