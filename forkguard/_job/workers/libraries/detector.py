"""Says which of a hundred thousand objects may have changed, in a few milliseconds.

It runs at every start of a worker. Touching an object from Python writes its reference count,
and so copies a page that the rank shares with the server. So wherever an object's memory shows
every change, C compares that memory with a copy.
"""

from __future__ import annotations

import abc
import array
import ctypes
import gc
import itertools
import types
from typing import Any, Callable, Iterable, Iterator

from forkguard._job.workers.base import c_api, cpython
from forkguard._job.workers.base.c_api import POINTER, WORD
from forkguard._job.workers.libraries import contents
from forkguard._job.workers.pickling.definitions import ABC_REGISTRY, registered_subclasses

_GROUP_SIZE = 16
_SEPARATOR = [object()]  # Shows when an item moves from one container to the next.


class _Group:
    """Containers whose memory does not show every change. Their items are compared in one go."""

    def __init__(self, list_items: Callable[..., Iterable[object]]) -> None:
        self.numbers: list[int] = []
        self._list_items = list_items
        self._sources: list[object] = []
        self._items: tuple[object, ...] = ()

    def add(self, number: int, *sources: object) -> None:
        self.numbers.append(number)
        self._sources += (*sources, _SEPARATOR)
        self._items += tuple(self._list_items(*sources, _SEPARATOR))

    def has_changed(self) -> bool:
        """Compare with the previous call."""
        before, self._items = self._items, tuple(self._list_items(*self._sources))
        return not contents.is_same(before, self._items)


class Detector:
    """Finds changed objects. The caller keeps them and their old contents alive."""

    def __init__(self) -> None:
        self._records = array.array("L")  # See csrc/hooks/changed_words.c.
        self._groups: dict[object, list[_Group]] = {itertools.chain: [], gc.get_referents: []}
        self._dicts: list[object] = []  # Kept alive, so that their addresses are not reused.
        self._abstract_classes: dict[int, tuple[type, frozenset[type]]] = {}
        self._abc_token = abc.get_cache_token()

    def _watch_range(self, number: int, address: int, copy: bytes) -> None:
        self._records.fromlist([number, address, len(copy) // WORD])
        self._records.frombytes(copy)

    def _add_to_group(self, number: int, list_items: Any, *sources: object) -> None:
        groups = self._groups[list_items]
        if not groups or len(groups[-1].numbers) == _GROUP_SIZE:
            groups.append(_Group(list_items))
        groups[-1].add(number, *sources)

    def _watch_items(self, number: int, value: Any, base: type) -> None:
        if ranges := cpython.container_ranges(value, base):
            for address, copy in ranges:
                self._watch_range(number, address, copy)
        elif base is dict:  # The collector skips string keys, and in early 3.13 some values.
            self._add_to_group(number, itertools.chain, dict.keys(value), dict.values(value))
        else:
            self._add_to_group(number, gc.get_referents, value)

    def _watch_dict(self, number: int, mapping: object) -> None:
        self._dicts.append(mapping)
        self._watch_items(number, mapping, dict)

    def watch(self, number: int, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._watch_range(number, *cpython.fields_range(value))
            if cpython.function_has_dict(value):
                self._watch_dict(number, vars(value))
            return
        layout = contents.layout_of(kind)
        if layout.is_class:
            self._watch_range(number, *cpython.bases_range(value))
            if issubclass(kind, abc.ABCMeta) and ABC_REGISTRY in vars(value):
                self._abstract_classes[number] = value, registered_subclasses(value)
        elif layout.slots:
            self._watch_range(number, *cpython.fields_range(value))
        elif layout.can_change_class:
            self._watch_range(number, *cpython.class_range(value))
        if layout.has_dict:
            self._watch_dict(number, c_api.instance_dict(value))
            if not layout.is_class:
                self._watch_range(number, *cpython.dict_pointer_range(value))
        if layout.container:
            self._watch_items(number, value, layout.container)
        elif kind is cpython.CachedFunction:
            self._watch_dict(number, cpython.cache_table(value))

    def changed(self) -> Iterator[int]:
        """Yield the number of each changed object at least once, and of a few that are not."""
        compare = c_api.function("forkguard_changed_words", ctypes.c_size_t, *[POINTER] * 3)
        address, length = self._records.buffer_info()
        numbers = (ctypes.c_size_t * (length // 4))()  # Each record has four words or more.
        yield from numbers[: compare(address, length, numbers)]
        for group in itertools.chain(*self._groups.values()):
            if group.has_changed():
                yield from group.numbers
        if self._abc_token != (token := abc.get_cache_token()):
            self._abc_token = token
            for number, (abstract, registered) in self._abstract_classes.items():
                if registered_subclasses(abstract) != registered:
                    yield number
