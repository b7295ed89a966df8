"""The objects of the libraries, by number, with the contents that they have in the server.

The rank takes it just before it forks the server, so both have the same numbers. The server adds
what it imports later, and matching.py then finds the rank's objects for the new numbers.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import re
import types
import weakref
from typing import Any, Callable, Iterator

from forkguard._job.workers import PACKAGES, caches, instances, memory, ownership, raw_memory
from forkguard._job.workers.libraries import contents, scope
from forkguard._job.workers.libraries.contents import ATOMS, ITEMS, STATE, Contents, layout_of
from forkguard._job.workers.libraries.detector import Detector

# Stands for a value that the server lacks or has only an old copy of, so it is always carried.
DIFFERENT = object()

_CACHE_NAME = re.compile("cache|memo(?!ry)", re.IGNORECASE)
_IMMUTABLE_TYPE = 1 << 8


@instances.per_class
def _has_hidden_state(kind: type) -> bool:
    """No snapshot can tell whether such an object has changed, or shares its memory."""
    origins = {(str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__}
    packages = {package for package, _ in origins}
    return (
        kind in (mmap.mmap, memoryview)
        or ("_io", "_IOBase") in origins
        or (not instances.is_pure_python(kind) and bool(instances.member_of(kind, "__next__")))
        or not origins.isdisjoint({("torch", "Tensor"), ("torch", "Generator")})
        or (not packages.isdisjoint(PACKAGES) and not kind.__module__.endswith(".context"))
    )


@instances.per_class
def _module_of_class(kind: type) -> object:
    return contents.namespace_of(kind).get("__module__") if instances.is_heap_type(kind) else None


@instances.per_class
def _have_instances_contents(kind: type) -> bool:
    module = _module_of_class(kind)
    is_per_process = str(module).startswith("_frozen_importlib") or kind.__name__ == "_MainThread"
    return not (layout_of(kind).is_opaque or is_per_process or scope.is_host(module))


def is_definition(value: object) -> bool:
    return issubclass(type(value), (type, types.FunctionType, types.ModuleType))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Many new containers would set off several full collections."""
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
        self.numbers: dict[int, int] = {}  # By id.
        self.contents: dict[int, Contents] = {}
        self.in_server: dict[str, int | None] = {}  # The numbers of the server's sys.modules.
        self.unimported: set[str] = set()  # The aliases, mocks and Nones in the rank's.
        self.modules = ownership.Modules()
        self.own, self.named = self.modules.own, self.modules.named
        self.cache_ids: set[int] = set()  # Of the dicts that are called a cache.
        self.suspects: set[int] = set()  # To be compared at every start.
        self._detector = Detector()
        self._module_names: dict[int, str] = {}
        self._polled: dict[int, Callable[[Any], object]] = {}
        self._unread: list[int] = []

    def _is_own(self, value: Any) -> bool:
        kind = type(value)
        if kind is types.FunctionType:
            module = value.__globals__.get("__name__")
        elif kind is caches.CachedFunction:
            module = vars(value).get("__module__")
        else:
            module = _module_of_class(value if issubclass(kind, type) else kind)
        return type(module) is str and module in self.own

    def is_always_carried(self, value: Any) -> bool:
        kind = type(value)
        if _has_hidden_state(kind) or self._is_own(value):
            return True
        return layout_of(kind).is_buffer and memory.is_borrowed(value)

    @staticmethod
    def _has_contents(value: Any) -> bool:
        kind = type(value)
        if kind is types.FunctionType:
            return not scope.is_per_process(value.__globals__.get("__name__"))
        if issubclass(kind, type):
            is_native = value.__flags__ & _IMMUTABLE_TYPE or not instances.is_heap_type(value)
            return not is_native and not scope.is_per_process(_module_of_class(value))
        if kind is caches.CachedFunction:  # Those of Python's own library only save time.
            return not ownership.is_standard(vars(value).get("__module__"))
        return _have_instances_contents(kind)

    def read(self, number: int) -> Contents:
        found = contents.read(self.objects[number])
        if number in self._module_names:
            module = self._module_names[number]
            for name in scope.ignored_names(module):
                found.pop(name, None)
            if scope.is_per_process(module):
                return {name: it for name, it in found.items() if self._is_own(it)}
        return found

    def enter(self, number: int, value: object) -> None:
        self.objects[number] = value
        self.numbers[id(value)] = number

    def note_module(self, module: Any, alias: str) -> None:
        if id(module) in self.numbers and ownership.is_module(module):
            name = ownership.namespace(module).get("__name__")
            self._module_names[self.numbers[id(module)]] = name if type(name) is str else alias

    def note_name(self, name: object, value: object) -> None:
        if issubclass(type(value), dict) and type(name) is str and _CACHE_NAME.search(name):
            self.cache_ids.add(id(value))

    def store(self, number: int, found: Contents) -> None:
        value = self.objects[number]
        if number not in self.contents:
            self._detector.watch(number, value)
        self.contents[number] = found
        raw_memory.hide_from_collector(found)
        if type(found.get(ITEMS)) is tuple:
            raw_memory.hide_from_collector(found[ITEMS])
        if STATE in found and (state := layout_of(type(value)).state) and state.is_polled:
            self._polled[number] = state.read

    def _visit(self, value: Any) -> bool:
        """Number what the value leads to. Return whether the server's copy can stand for it."""
        try:
            return id(value) in self.numbers or id(value) in self.named or self._visit_new(value)
        except Exception:
            return False

    def _visit_new(self, value: Any) -> bool:
        kind = type(value)
        if kind is dict or kind is list or kind is types.CellType:  # Most are, so these go first.
            has_contents = True
        elif parts := layout_of(kind).parts:
            members = parts(value)
            if issubclass(kind, weakref.ref) and not is_definition(members[0]):
                # Numbering the target would keep it alive.
                return members[0] is None or id(members[0]) in self.numbers
            return all([self._visit(it) for it in members if type(it) not in ATOMS])  # noqa: C419
        elif self.is_always_carried(value) or not self._visit_owner(value):
            return False
        else:
            has_contents = self._has_contents(value)
        self.enter(number := len(self.objects), value)
        if has_contents:
            self._unread.append(number)
        return True

    def _visit_owner(self, value: Any) -> bool:
        """A native method, such as a list's append, goes as the object that it is bound to."""
        owner = value.__self__ if type(value) is types.BuiltinFunctionType else None
        if owner is None or is_definition(owner):
            return True
        is_mutable = layout_of(type(owner)).container or self.is_always_carried(owner)
        return not is_mutable or self._visit(owner)

    def _note(self, number: int, found: Contents) -> None:
        for name, value in found.items():
            if type(value) in ATOMS or id(value) in self.numbers:
                continue
            self.note_name(name, value)
            if name == ITEMS:
                if all([self._visit(it) for it in value if type(it) not in ATOMS]):  # noqa: C419
                    continue
                found[name] = self._mark_items(value)  # The rank may refer to the other items.
            elif self._visit(value):
                continue
            else:
                found[name] = DIFFERENT
            self.suspects.add(number)
        self.store(number, found)

    def _mark_items(self, items: tuple[object, ...]) -> tuple[object, ...]:
        return tuple(it if type(it) in ATOMS or self._visit(it) else DIFFERENT for it in items)

    def changed(self) -> Iterator[tuple[int, Contents]]:
        """Yield the present contents of each object that is not as noted."""
        self.suspects.update(self._detector.changed())
        for number, read_state in self._polled.items():
            if not contents.is_same(read_state(self.objects[number]), self.contents[number][STATE]):
                self.suspects.add(number)
        for number in sorted(self.suspects):
            now = self.read(number)
            if not contents.are_same(now, self.contents[number]):
                yield number, now

    def update(self) -> set[int]:
        """Catch up with this process. Return the numbers whose contents are new."""
        with collector_paused():
            for name, module in self.modules.refresh().items():
                if module is None or not self._visit(module):
                    self.unimported.add(name)
                self.in_server[name] = self.numbers.get(id(module))
                self.note_module(module, name)
            noted = set()
            for number, found in list(self.changed()):
                self._note(number, found)
                noted.add(number)
            noted |= self._read_new()
            # The target of a weak reference may have been numbered after the reference was met.
            for number in noted & self.suspects:
                self._note(number, self.read(number))
            return noted | self._read_new()

    def _read_new(self) -> set[int]:
        noted = set()
        while self._unread:
            number = self._unread.pop()
            with contextlib.suppress(Exception):  # No odd object may stop a job.
                self._note(number, self.read(number))
                noted.add(number)
        return noted
