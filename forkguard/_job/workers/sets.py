"""Keeps the order of a set, from which scripts take the numbers of their labels and tokens.

The order depends on how the set grew, so adding the same members again can give another.
"""

from __future__ import annotations

import ctypes
import operator
from typing import Any, Iterator

from forkguard._job.workers.definitions import Reduction
from forkguard._job.workers.raw_memory import WORD, WORDS, bytes_at, first_word

# The fields of PySetObject. Each slot of its table has two words: a member and its hash.
_FILL, _MASK, _TABLE = (object.__basicsize__ // WORD + field for field in (0, 2, 3))
_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_Calloc", ctypes.pythonapi)
)
_DELETED = ctypes.c_void_p.in_dll(ctypes.pythonapi, "_PySet_Dummy").value


def _table(members: object) -> memoryview:
    start = first_word(members)
    return bytes_at(WORDS[start + _TABLE], (WORDS[start + _MASK] + 1) * 2 * WORD).cast("P")


def _with_order(base: Any) -> type:
    """For members whose hashes differ in the worker, so that no table has the rank's order."""

    class Ordered(base):  # type: ignore[misc]
        __slots__ = ("order",)

        def __iter__(self) -> Iterator[object]:
            last = len(self.order)
            return iter(sorted(base.__iter__(self), key=lambda it: self.order.get(it, last)))

        def __repr__(self) -> str:
            listed = f"{{{repr(list(self))[1:-1]}}}" if self else ""
            return listed if listed and base is set else f"{base.__name__}({listed})"

        def __reduce__(self) -> Reduction:
            return base, (list(self),)

    Ordered.__name__ = Ordered.__qualname__ = base.__name__
    return Ordered


_ORDERED = {base: _with_order(base) for base in (set, frozenset)}


def _new_set(base: Any, members: list[object], table: bytes) -> object:
    created = base(members)
    if all(map(operator.is_, created, members)) or len(created) != len(members):
        return created
    slots = memoryview(bytearray(table)).cast("P")
    keys = slots[::2].tolist()
    hashes = memoryview(table).cast("l")[1::2].tolist()
    used = [slot for slot, key in enumerate(keys) if key and hashes[slot] != -1]
    if [hashes[slot] for slot in used] != list(map(hash, members)):
        ordered = _ORDERED[base](members)
        ordered.order = {member: place for place, member in enumerate(members)}
        return ordered
    for slot, key in enumerate(keys):
        if key:
            slots[2 * slot] = _DELETED or 0
    for slot, member in zip(used, members):
        slots[2 * slot] = id(member)
    start = first_word(created)
    if len(keys) > WORDS[start + _MASK] + 1:
        WORDS[start + _TABLE] = _allocate(len(table), 1)
    WORDS[start + _MASK], WORDS[start + _FILL] = len(keys) - 1, len(keys) - keys.count(0)
    _table(created)[:] = slots
    return created


def survives_pickling(members: Any) -> bool:
    """Ask only where strings hash alike in the worker."""
    if len(members) < 2:
        return True
    in_order = list(members)
    return set(map(type, in_order)) <= {str, int, bool} and list(set(in_order)) == in_order


def reduce_set(members: Any) -> Reduction:
    return _new_set, (type(members), list(members), _table(members).tobytes())
