"""Updates a dict or set whose keys are id()s, since the copies in a worker have other ids."""

from __future__ import annotations

from typing import Any

from forkguard._job.workers.base.c_api import is_address


def has_id_keys(container: Any) -> bool:
    return is_address(next(iter(container), None))


def find_entries(container: Any, memo: dict[int, tuple[int, object]]) -> list[tuple[Any, ...]]:
    """Return (id, object, value) for each key that is the id of an object in the pickler's memo."""
    pairs = container.items() if type(container) is dict else zip(container, container)
    return [(key, memo[key][1], it) for key, it in pairs if type(key) is int and key in memo]


def rekey(container: Any, entries: list[tuple[Any, ...]]) -> None:
    if type(container) is dict:
        for old, _, _ in entries:
            container.pop(old, None)
        container.update({id(copy): value for _, copy, value in entries})
    else:
        container.difference_update(old for old, _, _ in entries)
        container.update(id(copy) for _, copy, _ in entries)
