"""The differences between the rank's libraries and the server's, as edits for a worker to make."""

from __future__ import annotations

import sys
import types
import warnings
import weakref
from typing import Any, Callable, Iterator, NamedTuple

from forkguard._job.workers import caches, identities, instances, reducers, stand_ins
from forkguard._job.workers.absent import MAKE_IT_THERE, Absent, explain
from forkguard._job.workers.libraries import contents
from forkguard._job.workers.libraries.contents import ITEMS, STATE
from forkguard._job.workers.libraries.snapshot import DIFFERENT, Snapshot, is_definition
from forkguard._job.workers.raw_memory import is_address


class Edit(NamedTuple):
    target: Any
    name: Any
    value: Any = None
    is_deletion: bool = False

    def describe(self) -> str:
        if not is_definition(self.target):
            return f"a library's {type(self.target).__qualname__}"
        return f"{getattr(self.target, '__qualname__', self.target.__name__)}.{self.name}"

    def has_weak_items(self) -> bool:
        return self.name == ITEMS and any(map(_is_weak, self.value))

    def without_entries(self, is_unwanted: Callable[[Any], bool], *, keys_only: bool) -> Edit:
        step = 2 if issubclass(type(self.target), dict) else 1
        entries = zip(*(self.value[first::step] for first in range(step)))
        kept = [it for it in entries if not any(map(is_unwanted, it[:1] if keys_only else it))]
        return self._replace(value=tuple(part for entry in kept for part in entry))


def _is_weak(value: object) -> bool:
    return issubclass(type(value), weakref.ref)


def without_lost_weak_items(edit: Edit, is_in_worker: Callable[[object], bool]) -> Edit:
    """A weak reference is no reason to copy its target."""

    def is_lost(item: Any) -> bool:
        return _is_weak(item) and not is_in_worker(weakref.ref.__call__(item))

    return edit.without_entries(is_lost, keys_only=False)


class _Address:
    def __reduce__(self) -> tuple[Any, ...]:
        return Absent, (explain("a native pointer", "it points into the rank", MAKE_IT_THERE),)


def _edit(target: Any, name: Any, value: Any, snapshot: Snapshot) -> Edit:
    def is_native(result: object) -> bool:
        """A worker computes such an entry of a cache again."""
        return reducers.holds_native(result, snapshot.numbers, if_picklable=False)

    layout = contents.layout_of(type(target))
    if name == STATE and layout.state and layout.state.to_carry:
        return Edit(target, name, layout.state.to_carry(target))
    if name == STATE and type(target) is caches.CachedFunction:
        return Edit(target, name, tuple(entry for entry in value if not is_native(entry)))
    if name != ITEMS:
        return Edit(target, name, _Address() if is_address(value) else value)
    edit = Edit(target, name, value)
    if id(target) in snapshot.cache_ids:
        edit = edit.without_entries(is_native, keys_only=False)
    if int in map(type, value):
        if issubclass(layout.container, (dict, set)):
            edit = edit.without_entries(is_address, keys_only=True)
        edit = edit._replace(value=tuple(_Address() if is_address(v) else v for v in edit.value))
    return edit


def find(snapshot: Snapshot) -> Iterator[Edit]:
    for number, now in snapshot.changed():
        target, then = snapshot.objects[number], snapshot.contents[number]
        is_lazy = instances.is_lazy(type(target))
        for name, value in now.items():
            old = then.get(name, DIFFERENT)
            if old is value or contents.is_same(old, value):
                continue
            # What __getattr__ has stored, it can make again; a native object could not be copied.
            if not (
                is_lazy and name not in then and reducers.holds_native(value, snapshot.numbers)
            ):
                yield _edit(target, name, value, snapshot)
        for name in then.keys() - now.keys():
            yield Edit(target, name, is_deletion=True)


def keyed_by_id(edits: list[Edit]) -> list[Any]:
    containers = (edit.target for edit in edits if edit.name == ITEMS)
    return [it for it in containers if type(it) in (dict, set) and identities.has_ids(it)]


def _is_submodule(target: Any, name: str) -> bool:
    return issubclass(type(target), types.ModuleType) and f"{target.__name__}.{name}" in sys.modules


def apply(target: Any, name: Any, value: Any, is_deletion: bool) -> None:
    if is_deletion:
        if not _is_submodule(target, name):  # The server may have imported more than the rank.
            contents.delete(target, name)
    else:
        contents.write(target, name, value)


def finish() -> None:
    warnings._filters_mutated()  # type: ignore[attr-defined]
    stand_ins.install()
