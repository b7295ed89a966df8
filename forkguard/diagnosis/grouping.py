"""Groups the ranks, hosts or events that a report shows as one."""

from __future__ import annotations

from typing import Callable, Hashable, Iterable, TypeVar

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


def group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """Unlike itertools.groupby, this needs no sorting. Groups and their items keep their order."""
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
