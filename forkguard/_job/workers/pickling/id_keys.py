"""Keeps a dict or set usable whose keys are the id() of objects that a worker gets copies of."""

from __future__ import annotations

from typing import Any, Callable, Iterator

from forkguard._job.workers.raw_memory import is_address


def has_ids(container: Any) -> bool:
    for key in container:
        return type(key) is int and is_address(key)
    return False


def entries_to_move(
    containers: list[Any], carried: Callable[[], dict[int, tuple[int, object]]]
) -> Iterator[tuple[Any, list[tuple[int, object, object]]]]:
    """Yield the arguments for move(). `carried` gives the pickler's memo, which is slow."""
    memo = carried() if containers else {}
    for container in list(containers):
        pairs = container.items() if isinstance(container, dict) else zip(container, container)
        found = [(key, memo[key][1], it) for key, it in pairs if type(key) is int and key in memo]
        if found:
            yield container, found


def move(container: Any, entries: list[tuple[int, object, object]]) -> None:
    if isinstance(container, dict):
        for old, _, _ in entries:
            container.pop(old, None)
        container.update({id(owner): value for _, owner, value in entries})
    else:
        container.difference_update(old for old, _, _ in entries)
        container.update(id(owner) for _, owner, _ in entries)
