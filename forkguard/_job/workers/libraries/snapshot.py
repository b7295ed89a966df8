"""The objects of the libraries, by number, with the contents that they have in the server.

The rank takes the snapshot just before it forks the server, so both have the same numbers. The
server adds what it imports later, and matching.py then finds the rank's objects for those numbers.
"""

from __future__ import annotations

import contextlib
import gc
import re
import sys
import types
import weakref
from typing import Any, Iterable, Iterator

from forkguard._job.workers.base import c_api, introspection
from forkguard._job.workers.base.cpython import CachedFunction
from forkguard._job.workers.base.introspection import is_definition, is_heap_type, per_class
from forkguard._job.workers.base.packages import is_multiprocessing
from forkguard._job.workers.libraries import contents
from forkguard._job.workers.libraries.contents import ATOMS, ITEMS, STATE, Contents, layout_of
from forkguard._job.workers.libraries.detector import Detector
from forkguard._job.workers.pickling import buffers
from forkguard._job.workers.process import modules, per_process

# Stored for a value that the server lacks, or may have a stale copy of. It never compares equal.
DIFFERENT = object()

_CACHE_NAME = re.compile("cache|memo(?!ry)", re.IGNORECASE)
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_HIDDEN_STATE = {
    *("mmap.mmap", "builtins.memoryview", "_io._IOBase"),
    *("torch.Tensor", "torch._C.Generator", "torch.Generator"),
}


@per_class
def _has_hidden_state(kind: type) -> bool:
    """No snapshot can show whether such an object has changed, or shares its memory."""
    names = introspection.base_names(kind)
    is_iterator = introspection.find_member(kind, "__next__") is not None
    return (
        not names.isdisjoint(_HIDDEN_STATE)
        or (is_iterator and not introspection.is_pure_python(kind))
        or (any(map(is_multiprocessing, names)) and not kind.__module__.endswith(".context"))
    )


@per_class
def _module_of_class(kind: type) -> str | None:
    module = c_api.instance_dict(kind).get("__module__") if is_heap_type(kind) else None
    return module if type(module) is str else None


def _module_of(value: Any) -> str | None:
    """Return the module that defines a function or a class, or the class of an instance."""
    kind = type(value)
    if kind is types.FunctionType:
        module = value.__globals__.get("__name__")
    elif kind is CachedFunction:
        module = vars(value).get("__module__")
    else:
        return _module_of_class(value if issubclass(kind, type) else kind)
    return module if type(module) is str else None


@per_class
def _are_instances_watched(kind: type) -> bool:
    is_import_state = str(_module_of_class(kind)).startswith("_frozen_importlib")
    is_excluded = is_import_state or kind.__name__ == "_MainThread"
    return not (layout_of(kind).is_opaque or is_excluded or per_process.is_runner_class(kind))


def _is_watched(value: Any, module: str | None) -> bool:
    kind = type(value)
    if kind is types.FunctionType:
        return not per_process.includes(module)
    if issubclass(kind, type):
        is_native = value.__flags__ & _IMMUTABLE_TYPE or not is_heap_type(value)
        return not is_native and not per_process.includes(module)
    if kind is CachedFunction:  # The standard library's caches only save time.
        return not modules.is_standard(module)
    return _are_instances_watched(kind)


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the collector: a snapshot makes enough containers for several full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Snapshot:
    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self.numbers: dict[int, int] = {}  # By id().
        self.contents: dict[int, Contents] = {}
        self.modules = modules.ModuleTracker()
        self.server_modules: dict[str, int | None] = {}  # The server's sys.modules, as numbers.
        self.unimportable: set[str] = set()  # The aliases, mocks and Nones in the rank's.
        self.cache_ids: set[int] = set()  # Of the dicts that are named like a cache.
        self.always_compared: set[int] = set()
        self._detector = Detector()
        self._unread: list[int] = []

    def is_always_copied(self, value: Any, module: str | None = None) -> bool:
        kind = type(value)
        if _has_hidden_state(kind) or (module or _module_of(value)) in self.modules.user:
            return True
        return layout_of(kind).is_buffer and buffers.may_be_shared(value)

    def read(self, number: int) -> Contents:
        found = contents.read(value := self.objects[number])
        if issubclass(type(value), types.ModuleType):
            module = str(found.get("__name__"))
            for name in per_process.variables(module):
                found.pop(name, None)
            if per_process.includes(module):
                return {n: it for n, it in found.items() if _module_of(it) in self.modules.user}
        return found

    def add(self, number: int, value: object) -> None:
        self.objects[number] = value
        self.numbers[id(value)] = number

    def removed_modules(self) -> list[str]:
        """Return the names that the rank has deleted from sys.modules, and the server still has."""
        missing = self.server_modules.keys() - sys.modules.keys()
        return [name for name in missing if self.server_modules[name] in self.objects]

    def note_if_cache(self, name: object, value: object) -> None:
        if issubclass(type(value), dict) and type(name) is str and _CACHE_NAME.search(name):
            self.cache_ids.add(id(value))

    def store(self, number: int, found: Contents) -> None:
        value, is_new = self.objects[number], number not in self.contents
        self.contents[number] = found
        if is_new:
            self._detector.watch(number, value)
        # Untracked containers do not slow down the job's garbage collections.
        c_api.gc_untrack(id(found))
        if type(found.get(ITEMS)) is tuple:
            c_api.gc_untrack(id(found[ITEMS]))
        if STATE in found and type(value) is not CachedFunction:  # The detector cannot see it.
            self.always_compared.add(number)

    def _visit(self, value: Any) -> bool:
        """Number the value. Return False if a worker needs a copy of it, and not the server's."""
        kind = type(value)
        if id(value) in self.numbers or id(value) in self.modules.named:
            return True
        try:
            if kind is dict or kind is list or kind is types.CellType:  # The commonest classes.
                is_watched = True
            elif parts := layout_of(kind).parts:
                members = parts(value)
                if issubclass(kind, weakref.ref) and not is_definition(members[0]):
                    # Numbering the target would keep it alive.
                    return members[0] is None or id(members[0]) in self.numbers
                return self._visit_all(members)
            elif self.is_always_copied(value, module := _module_of(value)) or (
                kind is types.BuiltinFunctionType and not self._visit_owner(value.__self__)
            ):
                return False
            else:
                is_watched = _is_watched(value, module)
        except Exception:  # A library's object may raise anything.
            return False
        self.add(number := len(self.objects), value)
        if is_watched:
            self._unread.append(number)
        return True

    def _visit_all(self, values: Iterable[object]) -> bool:
        return False not in [self._visit(it) for it in values if type(it) not in ATOMS]

    def _visit_owner(self, owner: Any) -> bool:
        """A native method, such as a list's append, is copied if the object it is bound to is."""
        if owner is None or is_definition(owner):
            return True
        is_mutable = layout_of(type(owner)).container or self.is_always_copied(owner)
        return not is_mutable or self._visit(owner)

    def _visit_and_store(self, number: int, found: Contents) -> None:
        for name, value in found.items():
            if type(value) in ATOMS or id(value) in self.numbers:
                continue
            self.note_if_cache(name, value)
            if self._visit_all(value) if name == ITEMS else self._visit(value):
                continue
            self.always_compared.add(number)
            found[name] = DIFFERENT
            if name == ITEMS:  # matching.py can still pair the other items.
                kept = (it if type(it) in ATOMS or self._visit(it) else DIFFERENT for it in value)
                found[name] = tuple(kept)
        self.store(number, found)

    def changed(self) -> Iterator[tuple[int, Contents]]:
        """Yield the present contents of each object that differs from the stored ones."""
        unconfirmed = set(self._detector.changed()) - self.always_compared
        self.always_compared |= unconfirmed
        for number in sorted(self.always_compared):
            now = self.read(number)
            if not contents.is_same_contents(now, self.contents[number]):
                yield number, now
            elif number in unconfirmed:
                self.always_compared.remove(number)

    def _read_new(self) -> set[int]:
        stored = set()
        while self._unread:
            number = self._unread.pop()
            try:
                self._visit_and_store(number, self.read(number))
            except Exception:  # A library's object may raise anything.
                self.always_compared.discard(number)
            else:
                stored.add(number)
        return stored

    def update(self) -> set[int]:
        """Catch up with this process. Return the numbers whose contents were stored."""
        with gc_paused():
            for name, module in self.modules.refresh().items():
                if module is None or not self._visit(module):
                    self.unimportable.add(name)
                self.server_modules[name] = self.numbers.get(id(module))
            changed = dict(self.changed())
            for number, found in changed.items():
                self._visit_and_store(number, found)
            stored = changed.keys() | self._read_new()
            # The target of a weak reference may have been numbered after the reference was met.
            for number in stored & self.always_compared:
                self._visit_and_store(number, self.read(number))
            return stored | self._read_new()
