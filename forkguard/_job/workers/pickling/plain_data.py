"""Tells long lists and dicts that marshal can copy, which it does many times faster than we do."""

from __future__ import annotations

import gc
import sys
from typing import Any

from forkguard._job.workers import identities

_CONSTANTS = {type(None), bool, int, float, str, bytes}
_CONTAINERS = {tuple, list, dict}


def _most_references(containers: list[Any]) -> int:
    return max(map(sys.getrefcount, containers))


def is_plain(container: Any) -> bool:
    """It holds only constants, and lists and dicts of them that nothing else refers to."""
    sample: list[Any] = [[]]
    when_unshared = _most_references(list(sample))
    level, is_shared = [container], False
    while True:
        if any(identities.has_ids(it) for it in level if type(it) is dict):
            return False
        level = gc.get_referents(*level)
        kinds = set(map(type, level)) - _CONSTANTS
        if not kinds or not kinds <= _CONTAINERS:
            return not kinds
        level = [it for it in level if type(it) in _CONTAINERS]
        is_shared = is_shared or _most_references(level) > when_unshared
        if is_shared and kinds != {tuple}:
            return False
