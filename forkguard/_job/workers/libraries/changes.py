"""The differences between the rank's libraries and the server's, as edits for a worker to apply."""

from __future__ import annotations

import sys
import types
import warnings
import weakref
from typing import Any, Callable, Iterator, NamedTuple

from forkguard._job.workers.base import cpython, introspection
from forkguard._job.workers.base.c_api import is_address
from forkguard._job.workers.base.placeholder import Placeholder, explain
from forkguard._job.workers.libraries import contents
from forkguard._job.workers.libraries.contents import ITEMS, STATE
from forkguard._job.workers.libraries.snapshot import DIFFERENT, Snapshot
from forkguard._job.workers.pickling import id_keys
from forkguard._job.workers.pickling.instances import holds_native_handle
from forkguard._job.workers.process import fabric_stubs

_replaced_contents: dict[int, object] = {}  # In a worker.


def _is_weak(value: object) -> bool:
    return issubclass(type(value), weakref.ref)


class Edit(NamedTuple):
    target: Any
    name: Any  # A key of the target's contents.
    value: Any = None
    is_deletion: bool = False

    def describe(self) -> str:
        if not introspection.is_definition(self.target):
            return f"a library's {type(self.target).__qualname__}"
        return f"{getattr(self.target, '__qualname__', self.target.__name__)}.{self.name}"

    def has_weak_items(self) -> bool:
        return self.name == ITEMS and any(map(_is_weak, self.value))

    def has_id_keys(self) -> bool:
        is_keyed = self.name == ITEMS and type(self.target) in (dict, set)
        return is_keyed and id_keys.has_id_keys(self.target)

    def without_entries(self, is_unwanted: Callable[[tuple[Any, ...]], bool]) -> Edit:
        """An entry is (key, value) for a dict, and otherwise (item,)."""
        step = 2 if issubclass(type(self.target), dict) else 1
        entries = zip(*(self.value[first::step] for first in range(step)))
        return self._replace(value=tuple(it for e in entries if not is_unwanted(e) for it in e))

    def without_weak_items_outside(self, is_in_worker: Callable[[object], bool]) -> Edit:
        """A weak reference is no reason to copy its target."""

        def is_dangling(item: Any) -> bool:
            return _is_weak(item) and not is_in_worker(weakref.ref.__call__(item))

        return self.without_entries(lambda entry: any(map(is_dangling, entry)))


class _NativePointer:
    def __reduce__(self) -> tuple[Any, ...]:
        return Placeholder, (explain("a native pointer", "it points into the rank's memory"),)


def _hide_address(value: object) -> object:
    return _NativePointer() if is_address(value) else value


def _make_edit(target: Any, name: Any, value: Any, snapshot: Snapshot) -> Edit:
    def is_recomputed(cache_entry: object) -> bool:
        return holds_native_handle(cache_entry, snapshot.numbers, trust_libraries=True)

    layout = contents.layout_of(type(target))
    if name == STATE and layout.is_buffer:
        return Edit(target, name, layout.state.read_data(target))
    if name == STATE and type(target) is cpython.CachedFunction:
        return Edit(target, name, tuple(entry for entry in value if not is_recomputed(entry)))
    if name != ITEMS:
        return Edit(target, name, _hide_address(value))
    edit = Edit(target, name, value)
    if id(target) in snapshot.cache_ids:
        edit = edit.without_entries(lambda entry: any(map(is_recomputed, entry)))
    if int in map(type, value):
        if issubclass(layout.container, (dict, set)):  # id_keys.py restores those that it can.
            edit = edit.without_entries(lambda entry: is_address(entry[0]))
        edit = edit._replace(value=tuple(map(_hide_address, edit.value)))
    return edit


def find(snapshot: Snapshot) -> Iterator[Edit]:
    for number, now in snapshot.changed():
        target, stored = snapshot.objects[number], snapshot.contents[number]
        is_lazy = introspection.find_member(type(target), "__getattr__") is not None
        for name, value in now.items():
            old = stored.get(name, DIFFERENT)
            if old is value or contents.is_same(old, value):
                continue
            # The worker's __getattr__ can make a native object again, which is better than a copy.
            is_made_again = (
                is_lazy
                and name not in stored
                and holds_native_handle(value, snapshot.numbers, trust_libraries=False)
            )
            if not is_made_again:
                yield _make_edit(target, name, value, snapshot)
        for name in stored.keys() - now.keys():
            yield Edit(target, name, is_deletion=True)


def apply(target: Any, name: Any, value: Any, is_deletion: bool) -> None:
    """In the worker. The arguments are an Edit's fields."""
    # Freeing the server's old value could close a descriptor that now belongs to another file.
    if id(target) not in _replaced_contents:
        _replaced_contents[id(target)] = contents.read(target)
    is_module = issubclass(type(target), types.ModuleType)
    if not is_deletion:
        contents.write(target, name, value)
    # The server may have imported submodules that the rank has not.
    elif not (is_module and f"{target.__name__}.{name}" in sys.modules):
        contents.delete(target, name)


def finish() -> None:
    """Call this in the worker after the edits."""
    warnings._filters_mutated()  # type: ignore[attr-defined]
    fabric_stubs.install()  # An edit may have replaced sys.meta_path.
