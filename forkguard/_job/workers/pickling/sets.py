"""Keeps the order of a set, by which scripts number their labels and tokens.

The order depends on how the set grew, so adding the same members again can give another order.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, Iterator

from forkguard._job.workers.base import cpython
from forkguard._job.workers.pickling.reduction import Reduction


def _new_set(base: Any, members: list[object], table: tuple[bytes, int]) -> object:
    created = base(members)
    is_same_order = len(created) != len(members) or all(map(operator.is_, created, members))
    if cpython.write_set_table(created, members, *table) or is_same_order:
        return created
    ordered = _ordered_subclass(base)(members)
    ordered.order = {member: place for place, member in enumerate(members)}
    return ordered


@functools.lru_cache(maxsize=None)
def _ordered_subclass(base: Any) -> type:
    """For members that hash differently in the worker, where no table has the rank's order."""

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


def reduce_set(members: Any, has_same_hash_seed: bool) -> Reduction | None:
    """Return None if pickle, which is faster, builds the same table."""
    in_order, table = list(members), cpython.read_set_table(members)
    has_same_hashes = has_same_hash_seed and set(map(type, in_order)) <= {str, int}
    if has_same_hashes and cpython.read_set_table(set(in_order)) == table:
        return None
    return _new_set, (type(members), in_order, table)
