"""Pairs the rank's objects with those that the server got by importing the same modules itself.

The server describes its objects. The rank walks its own beside that description, from the modules
on. Where the two disagree, the job has changed something, or the import gave something else.

In a description an atom stands for itself, [number] for a numbered object, a tuple for an
immutable object with its parts, and Ellipsis for what is always carried.
"""

from __future__ import annotations

import collections
import contextlib
import re
import types
import zlib
from typing import Any, Callable, Iterable, Sequence

from forkguard._job.workers import instances, ownership
from forkguard._job.workers.libraries import contents, scope
from forkguard._job.workers.libraries.contents import ATOMS, ITEMS, layout_of
from forkguard._job.workers.libraries.snapshot import DIFFERENT, Snapshot, collector_paused
from forkguard._job.workers.raw_memory import is_address

_ADDRESS = ("an address",)
_LEAST_ID = 1 << 16
_PLAIN = ATOMS - {types.CodeType, int}
_hexadecimal = re.compile("0x[0-9a-f]+")


def _native_repr(kind: type) -> Callable[[Any], str] | None:
    layout = layout_of(kind)
    if layout.container or layout.state or issubclass(kind, (types.ModuleType, BaseException)):
        return None
    if kind in (types.CellType, types.SimpleNamespace) or kind.__name__ == "Absent":
        return None
    methods = (vars(base).get("__repr__") for base in kind.__mro__[:-1])
    return next((it for it in methods if type(it) is types.WrapperDescriptorType), None)


_repr_of = instances.per_class(_native_repr)


def _fingerprint(value: Any) -> str:
    """What two objects must have in common to be paired, whatever their contents."""
    kind = type(value)
    if kind is types.FunctionType:
        return f"{value.__globals__.get('__name__')} {value.__code__.co_name}"
    if issubclass(kind, type):
        return type.__repr__(value)
    if issubclass(kind, types.ModuleType):
        return f"{kind.__qualname__} {ownership.namespace(value).get('__name__')}"
    if (state := layout_of(kind).state) and state.to_carry and hasattr(kind, "strides"):
        return f"{kind.__qualname__} {value.shape} {value.dtype.str}"
    show = _repr_of(kind)
    try:
        return kind.__qualname__ + (_hexadecimal.sub("", show(value)) if show else "")
    except Exception:
        return kind.__qualname__


def _describe_code(code: types.CodeType) -> tuple[object, ...]:
    constants = [it for it in code.co_consts if type(it) in (str, int, float, bool)]
    text = repr((code.co_names, constants)).encode(errors="replace")
    return "code", code.co_firstlineno, zlib.crc32(text + code.co_code)


class Describer:
    """In the server."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._first_new = len(snapshot.objects)
        self._changed: set[int] = set()
        self._modules = dict(snapshot.in_server)

    def update(self) -> None:
        self._changed.update(self._snapshot.update())

    def _describe(self, value: Any) -> object:
        kind, snapshot = type(value), self._snapshot
        if kind in _PLAIN:
            return value
        if kind is int:
            return _ADDRESS if value in snapshot.numbers or is_address(value) else value
        if kind is types.CodeType:
            return _describe_code(value)
        if id(value) in snapshot.named:
            return ("named", *snapshot.named[id(value)])
        if value is DIFFERENT:
            return ...
        if id(value) in snapshot.numbers:
            return [snapshot.numbers[id(value)]]
        parts = layout_of(kind).parts
        return (f"a {kind.__name__}", *map(self._describe, parts(value))) if parts else ...

    def take_news(self) -> dict[str, Any]:
        snapshot = self._snapshot
        new = range(self._first_new, len(snapshot.objects))
        with collector_paused():
            news = {
                "fingerprints": {number: _fingerprint(snapshot.objects[number]) for number in new},
                "contents": {
                    number: {
                        name: self._describe(value)
                        for name, value in snapshot.contents[number].items()
                        if type(name) is str
                    }
                    for number in self._changed
                },
                "modules": dict(snapshot.in_server.items() - self._modules.items()),
            }
        self._first_new, self._changed = new.stop, set()
        self._modules.update(snapshot.in_server)
        return news


def _are_nan(one: Any, other: Any) -> bool:
    return bool(one != one and other != other)


def _numbered(labels: Iterable[object]) -> list[tuple[object, int]]:
    """Tell equal labels apart by their order."""
    seen: dict[object, int] = collections.defaultdict(int)
    found = []
    for label in labels:
        seen[label] += 1
        found.append((label, seen[label]))
    return found


class Matcher:
    """In the rank."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._fingerprints: dict[int, str] = {}  # Of the server's objects that have no pair yet.
        self._described: dict[int, dict[str, Any]] = {}
        self._due: collections.deque[int] = collections.deque()
        self._due_last: collections.deque[int] = collections.deque()

    def _pair(self, number: int, value: object) -> bool:
        snapshot = self._snapshot
        if number in snapshot.objects or id(value) in snapshot.numbers:
            return snapshot.numbers.get(id(value)) == number
        if self._fingerprints.get(number) != _fingerprint(value):
            return False
        if snapshot.is_always_carried(value):
            return False
        snapshot.enter(number, value)
        del self._fingerprints[number]
        if number in self._described:
            self._queue(number)
        return True

    def _queue(self, number: int) -> None:
        # Members of a set, and keys, have no name: it helps if they are paired elsewhere first.
        is_unordered = layout_of(type(self._snapshot.objects[number])).container in (set, dict)
        (self._due_last if is_unordered else self._due).append(number)

    def _agrees(self, description: Any, value: Any) -> bool:
        form, kind = type(description), type(value)
        if form is list:
            return kind not in ATOMS and self._pair(description[0], value)
        if form is not tuple:
            return form is kind and (description == value or _are_nan(description, value))
        if description == _ADDRESS:
            return kind is int and value > _LEAST_ID
        if kind is types.CodeType:
            return bool(description == _describe_code(value))
        if description[0] == "named":
            return bool(description[1:] == self._snapshot.named.get(id(value)))
        parts = layout_of(kind).parts
        if not parts or description[0] != f"a {kind.__name__}":
            return False
        if issubclass(kind, frozenset):
            return self._agree_unordered(description[1:], parts(value), 1)
        return self._agree_in_order(description[1:], parts(value))

    def _agree_in_order(self, described: Sequence[Any], values: Sequence[Any]) -> bool:
        return all(list(map(self._agrees, described, values))) and len(described) == len(values)

    def _label_described(self, description: Any) -> object:
        if type(description) is list:
            return self._fingerprints.get(description[0], description[0]), "object"
        if type(description) is not tuple or description[0] in ("named", "code", *_ADDRESS):
            return description
        return self._label_parts(description[0], map(self._label_described, description[1:]))

    def _label_value(self, value: Any) -> object:
        kind, snapshot = type(value), self._snapshot
        if kind is types.CodeType:
            return _describe_code(value)
        if kind in ATOMS:
            is_id = kind is int and (value in snapshot.numbers or is_address(value))
            return _ADDRESS if is_id else value
        if id(value) in snapshot.named:
            return ("named", *snapshot.named[id(value)])
        if parts := layout_of(kind).parts:
            return self._label_parts(f"a {kind.__name__}", map(self._label_value, parts(value)))
        number = snapshot.numbers.get(id(value))
        return _fingerprint(value) if number is None else number, "object"

    @staticmethod
    def _label_parts(kind: str, labels: Iterable[object]) -> object:
        return kind, frozenset(labels) if kind == "a frozenset" else tuple(labels)

    def _agree_unordered(self, described: Sequence[Any], values: Sequence[Any], step: int) -> bool:
        """Compare the members of a set (step 1), or the keys and values of a dict (step 2)."""
        theirs = _numbered(map(self._label_described, described[::step]))
        ours = _numbered(map(self._label_value, values[::step]))
        places = {label: index * step for index, label in enumerate(theirs)}
        is_same = len(theirs) == len(ours) if step == 1 else theirs == ours  # A dict has an order.
        for index, label in enumerate(ours):
            place, first = places.get(label), index * step
            if place is None:
                is_same = False
            # The order of a set says nothing about which of two like members is which.
            elif label[0] != _ADDRESS and (step == 2 or (label[0], 2) not in places):
                pairs = described[place : place + step], values[first : first + step]
                is_same &= self._agree_in_order(*pairs)
        return is_same

    def _agree_on_items(self, description: Any, items: tuple[Any, ...], container: Any) -> bool:
        if container is set:
            return self._agree_unordered(description[1:], items, 1)
        if issubclass(container, dict):
            return self._agree_unordered(description[1:], items, 2)
        return self._agree_in_order(description[1:], items)

    def _compare(self, number: int) -> None:
        snapshot = self._snapshot
        ours = snapshot.read(number)
        theirs = {name: it for name, it in ours.items() if type(name) is not str}
        for name, description in self._described.pop(number).items():
            value = ours.get(name, DIFFERENT)
            if name == ITEMS:
                container = contents.layout_of(type(snapshot.objects[number])).container
                is_same = self._agree_on_items(description, value, container)
            else:
                is_same = value is not DIFFERENT and self._agrees(description, value)
                snapshot.note_name(name, value)
            theirs[name] = value if is_same else DIFFERENT
            if not is_same:
                snapshot.suspects.add(number)
        if len(theirs) != len(ours):
            snapshot.suspects.add(number)
        snapshot.store(number, theirs)

    def take(self, news: dict[str, Any], modules: dict[str, Any]) -> None:
        """`modules` are those that the rank has imported since the last news."""
        snapshot = self._snapshot
        with collector_paused():
            snapshot.in_server.update(news["modules"])
            for name in modules.keys() - snapshot.in_server.keys():
                snapshot.modules.adopt(name)
            self._fingerprints.update(news["fingerprints"])
            self._described.update(news["contents"])
            for number in news["contents"].keys() & snapshot.objects.keys():
                self._queue(number)
            for name, module in modules.items():
                number = snapshot.in_server.get(name)
                if number is not None and self._pair(number, module):
                    snapshot.note_module(module, name)
                elif not ownership.is_named(module, name) and not scope.is_per_process(name):
                    snapshot.unimported.add(name)
            while due := self._due or self._due_last:
                with contextlib.suppress(Exception):  # No odd object may stop a job.
                    self._compare(due.popleft())
