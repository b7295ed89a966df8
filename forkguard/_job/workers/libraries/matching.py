"""Pairs the rank's objects with those that the server got by importing the same modules itself.

The server describes its objects. The rank walks its own alongside that description, starting at
the modules. Where the two disagree, the job has changed something, or the imports differed.

In a description an atom stands for itself, [number] for a numbered object, a tuple for an
immutable object with its parts, and Ellipsis for an object that is always copied.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
import types
import zlib
from typing import Any, Callable, Iterable, Iterator, Sequence

from forkguard._job.workers.base.c_api import is_address
from forkguard._job.workers.base.introspection import per_class
from forkguard._job.workers.base.placeholder import Placeholder
from forkguard._job.workers.libraries.contents import ATOMS, ITEMS, layout_of
from forkguard._job.workers.libraries.snapshot import DIFFERENT, Snapshot, gc_paused
from forkguard._job.workers.process import modules, per_process

_ADDRESS = ("address",)
_LOWEST_ID = 1 << 16
_HEXADECIMAL = re.compile("0x[0-9a-f]+")


@per_class
def _native_repr(kind: type) -> Callable[[Any], str] | None:
    """Return the __repr__ that native code defines, unless it shows contents that can change."""
    layout = layout_of(kind)
    if layout.container or layout.state or issubclass(kind, (types.ModuleType, BaseException)):
        return None
    if kind in (types.CellType, types.SimpleNamespace, Placeholder):
        return None
    methods = (vars(base).get("__repr__") for base in kind.__mro__[:-1])
    return next((it for it in methods if type(it) is types.WrapperDescriptorType), None)


def _fingerprint(value: Any) -> str:
    """What two objects must have in common to be paired, whatever their contents."""
    kind = type(value)
    if kind is types.FunctionType:
        return f"{value.__globals__.get('__name__')} {value.__code__.co_name}"
    if issubclass(kind, type):
        return type.__repr__(value)
    if issubclass(kind, types.ModuleType):
        return f"{kind.__qualname__} {modules.namespace(value).get('__name__')}"
    if layout_of(kind).is_buffer and hasattr(kind, "strides"):
        return f"{kind.__qualname__} {value.shape} {value.dtype.str}"
    show = _native_repr(kind)
    try:
        return kind.__qualname__ + (_HEXADECIMAL.sub("", show(value)) if show else "")
    except Exception:
        return kind.__qualname__


def _describe(value: Any, snapshot: Snapshot, *, in_rank: bool = False) -> object:
    """In the rank, an object that has no number yet is described as [fingerprint]."""
    kind = type(value)
    if kind is int:
        return _ADDRESS if value in snapshot.numbers or is_address(value) else value
    if kind is types.CodeType:
        constants = [it for it in value.co_consts if type(it) in (str, int, float, bool)]
        text = repr((value.co_names, constants)).encode(errors="replace")
        return "code", value.co_firstlineno, zlib.crc32(text + value.co_code)
    if kind in ATOMS:
        return value
    if id(value) in snapshot.modules.named:
        return ("named", *snapshot.modules.named[id(value)])
    if id(value) in snapshot.numbers:
        return [snapshot.numbers[id(value)]]
    if parts := layout_of(kind).parts:
        described = (_describe(it, snapshot, in_rank=in_rank) for it in parts(value))
        return (f"a {kind.__name__}", *described)
    return [_fingerprint(value)] if in_rank else ...


class Describer:
    """In the server: describes its objects for the rank's Matcher."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._first_new = len(snapshot.objects)
        self._stored: set[int] = set()
        self._modules = dict(snapshot.server_modules)

    def update(self) -> None:
        self._stored |= self._snapshot.update()

    def describe_changes(self) -> dict[str, Any]:
        """Describe what the updates since the last call have found."""
        snapshot = self._snapshot
        new = range(self._first_new, len(snapshot.objects))
        with gc_paused():
            description = {
                "fingerprints": {number: _fingerprint(snapshot.objects[number]) for number in new},
                "contents": {
                    number: {
                        name: _describe(value, snapshot)
                        for name, value in snapshot.contents[number].items()
                        if type(name) is str
                    }
                    for number in self._stored
                },
                "modules": dict(snapshot.server_modules.items() - self._modules.items()),
            }
        self._first_new, self._stored = new.stop, set()
        self._modules.update(snapshot.server_modules)
        return description


def _with_occurrence(labels: Iterable[object]) -> list[tuple[object, int]]:
    """Add to each label how often it has occurred before, which makes equal labels distinct."""
    counters: dict[object, Iterator[int]] = collections.defaultdict(itertools.count)
    return [(label, next(counters[label])) for label in labels]


class Matcher:
    """In the rank: pairs its objects with those that the server has described."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._fingerprints: dict[int, str] = {}  # Of the server's objects that are not paired yet.
        self._descriptions: dict[int, dict[str, Any]] = {}
        self._queue: collections.deque[int] = collections.deque()
        self._late_queue: collections.deque[int] = collections.deque()

    def _pair(self, number: int, value: object) -> bool:
        snapshot = self._snapshot
        if number in snapshot.objects or id(value) in snapshot.numbers:
            return snapshot.numbers.get(id(value)) == number
        if self._fingerprints.get(number) != _fingerprint(value):
            return False
        if snapshot.is_always_copied(value):
            return False
        snapshot.add(number, value)
        del self._fingerprints[number]
        if number in self._descriptions:
            self._enqueue(number)
        return True

    def _enqueue(self, number: int) -> None:
        # Keys and set members are easier to identify once they have been paired under a name.
        is_keyed = layout_of(type(self._snapshot.objects[number])).container in (set, dict)
        (self._late_queue if is_keyed else self._queue).append(number)

    def _matches(self, description: Any, value: Any) -> bool:
        """Compare, and pair each object with the number that the description has in its place."""
        form, kind = type(description), type(value)
        if form is list:
            return kind not in ATOMS and self._pair(description[0], value)
        if form is not tuple:
            is_nan = description != description
            return form is kind and bool(value != value if is_nan else value == description)
        if description == _ADDRESS:
            return kind is int and value > _LOWEST_ID
        if description[0] in ("code", "named"):
            return bool(description == _describe(value, self._snapshot))
        parts = layout_of(kind).parts
        if not parts or description[0] != f"a {kind.__name__}":
            return False
        container = set if issubclass(kind, frozenset) else list
        return self._items_match(description[1:], parts(value), container)

    def _all_match(self, described: Sequence[Any], values: Sequence[Any]) -> bool:
        """Unlike all(), continue after a mismatch, to pair as many objects as possible."""
        return all(list(map(self._matches, described, values))) and len(described) == len(values)

    def _label(self, description: Any) -> object:
        """Return a hashable value that is equal for a key in the server and in the rank."""
        if type(description) is list:
            return self._fingerprints.get(description[0], description[0]), "object"
        if type(description) is not tuple or not description[0].startswith("a "):
            return description
        collect = frozenset if description[0] == "a frozenset" else tuple
        return description[0], collect(map(self._label, description[1:]))

    def _items_match(self, described: Sequence[Any], values: Sequence[Any], container: Any) -> bool:
        if not issubclass(container, (set, dict)):
            return self._all_match(described, values)
        step = 1 if container is set else 2
        keys = (_describe(it, self._snapshot, in_rank=True) for it in values[::step])
        ours = _with_occurrence(map(self._label, keys))
        theirs = _with_occurrence(map(self._label, described[::step]))
        places = {label: index * step for index, label in enumerate(theirs)}
        is_same = len(theirs) == len(ours) if container is set else theirs == ours
        for index, label in enumerate(ours):
            place, first = places.get(label), index * step
            # A set's order does not say which of two members with one label is which.
            is_ambiguous = container is set and (label[0], 1) in places
            if place is None:
                is_same = False
            elif label[0] != _ADDRESS and not is_ambiguous:
                entries = described[place : place + step], values[first : first + step]
                is_same &= self._all_match(*entries)
        return is_same

    def _compare(self, number: int) -> None:
        """Store as the object's contents the rank's values that the server has too."""
        snapshot = self._snapshot
        ours = snapshot.read(number)
        theirs = {name: it for name, it in ours.items() if type(name) is not str}
        is_all_same = True
        for name, description in self._descriptions.pop(number).items():
            value = ours.get(name, DIFFERENT)
            if name == ITEMS:
                container = layout_of(type(snapshot.objects[number])).container
                is_same = self._items_match(description[1:], value, container)
            else:
                is_same = value is not DIFFERENT and self._matches(description, value)
                snapshot.note_if_cache(name, value)
            theirs[name] = value if is_same else DIFFERENT
            is_all_same &= is_same
        snapshot.store(number, theirs)
        if not is_all_same or len(theirs) != len(ours):
            snapshot.always_compared.add(number)

    def match(self, description: dict[str, Any], new_modules: dict[str, Any]) -> None:
        """`new_modules` are those that the rank has imported since the last description."""
        snapshot = self._snapshot
        with gc_paused():
            snapshot.server_modules.update(description["modules"])
            self._fingerprints.update(description["fingerprints"])
            self._descriptions.update(description["contents"])
            for number in description["contents"].keys() & snapshot.objects.keys():
                self._enqueue(number)
            for name, module in new_modules.items():
                number = snapshot.server_modules.get(name)
                if number is not None and self._pair(number, module):
                    continue
                if name not in snapshot.server_modules or number in snapshot.objects:
                    snapshot.modules.treat_as_user_module(name)
                if not modules.is_named(module, name) and not per_process.includes(name):
                    snapshot.unimportable.add(name)
            while queue := self._queue or self._late_queue:
                with contextlib.suppress(Exception):  # A library's object may raise anything.
                    self._compare(queue.popleft())
