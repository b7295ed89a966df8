"""Says which of a hundred thousand objects may have changed, in a few milliseconds.

It runs at every start of a worker. Looking at an object from Python would write its reference
count, and so copy its page, which the rank shares with the server. So wherever one word of memory
shows a change, that word is read in place.
"""

from __future__ import annotations

import abc
import array
import gc
import itertools
import operator
import sys
import types
from typing import Any, Iterable, Iterator

from forkguard._job import shim
from forkguard._job.workers import caches
from forkguard._job.workers.definitions import REGISTERED, registered_with
from forkguard._job.workers.libraries import contents
from forkguard._job.workers.raw_memory import WORD, WORDS, word_holding


def _sample(first: int = 0, *, second: int = 0) -> None:
    pass


# Offsets in an object, in bytes.
_FUNCTION_FIELDS = [
    word_holding(_sample, field) * WORD
    for field in (_sample.__code__, _sample.__defaults__, _sample.__kwdefaults__, vars(_sample))
]
_BASES = word_holding(Exception, Exception.__bases__) * WORD
_CLASS = word_holding(_sample, types.FunctionType) * WORD
_LIST_SIZE = object.__basicsize__
_SET_USED = object.__basicsize__ + WORD
# Until 3.12, every change to a dict gives it a new ma_version_tag.
_DICT_VERSION = 3 * WORD if sys.version_info < (3, 13) else None
_MANAGED_DICT = -3 * WORD
_HAS_GIL = "t" not in sys.abiflags  # Or another thread could free a list's items as they are read.
_GROUP = 32


def _members_of(container: Any) -> list[object]:
    members = gc.get_referents(container)
    if issubclass(type(container), dict):
        members += dict.keys(container)  # The collector skips keys that are strings.
    return members


class _Members:
    """A group of containers, which is compared as one while none of them changes."""

    def __init__(self, watched: list[tuple[int, Any, list[object]]]) -> None:
        self._group(watched)

    def _group(self, watched: list[tuple[int, Any, list[object]]]) -> None:
        self._watched = watched
        containers = [container for _, container, _ in watched]
        self._dicts = [dict.keys(it) for it in containers if issubclass(type(it), dict)]
        # Each container is followed by a list that holds it, to mark where its members end.
        self._marked = [part for container in containers for part in (container, [container])]
        self._members: list[object] | None = None

    def _list(self) -> list[object]:
        members = gc.get_referents(*self._marked)
        members += itertools.chain.from_iterable(self._dicts)
        return members

    def changed(self) -> Iterable[int]:
        members = self._list()
        if self._members is not None and _are_identical(self._members, members):
            return ()
        found = {n for n, it, old in self._watched if not _are_identical(old, _members_of(it))}
        if found:
            self._group([entry for entry in self._watched if entry[0] not in found])
        else:
            self._members = members
        return found


def _are_identical(one: list[object], other: list[object]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


class Detector:
    """The caller keeps each object alive, and its old contents too, so no address is reused."""

    def __init__(self) -> None:
        self._words = array.array("L")
        self._groups: list[_Members] = []
        self._ungrouped: list[tuple[int, Any, list[object]]] = []
        self._namespaces: list[object] = []
        self._abstract: dict[int, tuple[type, frozenset[type]]] = {}
        self._abc_token = abc.get_cache_token()

    def _watch_word(self, number: int, address: int) -> None:
        self._words.fromlist([address, WORDS[address // WORD - 1], number, 0])

    def _watch_list(self, number: int, members: list[object]) -> None:
        """Its length, the address of its items, and the items while that memory is the list's."""
        listed, size_at = list.copy(members), id(members) + _LIST_SIZE
        size = len(listed)
        items = WORDS[size_at // WORD]
        words = [size_at, size, number, size + 1, size_at + WORD, items, number, size]
        for index, member in enumerate(listed):
            words += items + index * WORD, id(member), number, 0
        self._words.fromlist(words)

    def _watch_members(self, number: int, container: object) -> None:
        self._ungrouped.append((number, container, _members_of(container)))

    def _watch_dict(self, number: int, mapping: object) -> None:
        self._namespaces.append(mapping)
        if _DICT_VERSION:
            self._watch_word(number, id(mapping) + _DICT_VERSION)
        else:
            self._watch_members(number, mapping)

    def watch(self, number: int, value: Any) -> None:
        kind, start = type(value), id(value)
        if kind is types.FunctionType:
            for offset in _FUNCTION_FIELDS:
                self._watch_word(number, start + offset)
            if (attributes := contents.function_attributes(value)) is not None:
                self._watch_dict(number, attributes)
            return
        layout = contents.layout_of(kind)
        if layout.is_class:
            self._watch_word(number, start + _BASES)
        elif layout.can_change_class:
            self._watch_word(number, start + _CLASS)
        if layout.has_dict:
            self._watch_dict(number, namespace := contents.namespace_of(value))
            pointer = start + (kind.__dictoffset__ if kind.__dictoffset__ > 0 else _MANAGED_DICT)
            if WORDS[pointer // WORD - 1] == id(namespace):
                self._watch_word(number, pointer)
        if layout.slots and not layout.is_class:
            for offset in range(object.__basicsize__, kind.__basicsize__, WORD):
                self._watch_word(number, start + offset)
        if layout.container is dict:
            self._watch_dict(number, value)
        elif layout.container is list and _HAS_GIL:
            self._watch_list(number, value)
        elif layout.container is set and not set.__len__(value):
            self._watch_word(number, start + _SET_USED)
        elif layout.container:
            self._watch_members(number, value)
        elif kind is caches.CachedFunction:
            self._watch_dict(number, caches.table_of(value))
        elif issubclass(kind, abc.ABCMeta) and REGISTERED in vars(value):
            self._abstract[number] = value, registered_with(value)

    def changed(self) -> Iterator[int]:
        """An object that has been named once may not be named again."""
        yield from shim.load().changed_words(self._words)
        while self._ungrouped:
            self._groups.append(_Members(self._ungrouped[-_GROUP:]))
            del self._ungrouped[-_GROUP:]
        for group in self._groups:
            yield from group.changed()
        if self._abc_token != (token := abc.get_cache_token()):
            self._abc_token = token
            for number, (abstract, registered) in self._abstract.items():
                if registered_with(abstract) != registered:
                    yield number
