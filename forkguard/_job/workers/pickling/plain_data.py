"""Copies long lists and dicts of plain data with marshal, which is many times faster."""

from __future__ import annotations

import gc
import marshal
import sys
from typing import Any

from forkguard._job.workers.base.introspection import CONSTANTS
from forkguard._job.workers.pickling.id_keys import has_id_keys
from forkguard._job.workers.pickling.reduction import Reduction

_CONTAINERS = {tuple, list, dict}


def _most_references(containers: list[Any]) -> int:
    return max(map(sys.getrefcount, containers))


def reduce(container: Any) -> Reduction | None:
    """Return None unless it holds only constants, and containers of them that have no other user.

    marshal does not share pickle's memo, so a list with a second user would be copied twice.
    """
    sample: list[Any] = [[]]
    when_unshared = _most_references(list(sample))
    level, is_shared = [container], False
    while not any(has_id_keys(it) for it in level if type(it) is dict):
        level = gc.get_referents(*level)
        kinds = set(map(type, level)) - CONSTANTS
        if not kinds:
            return marshal.loads, (marshal.dumps(container),)
        if not kinds <= _CONTAINERS:
            break
        level = [it for it in level if type(it) in _CONTAINERS]
        is_shared = is_shared or _most_references(level) > when_unshared
        if is_shared and kinds != {tuple}:
            break
    return None
