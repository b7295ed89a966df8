"""Finds the interpreter's private lists of fork hooks and codecs, which no API returns."""

from __future__ import annotations

import codecs
import encodings
import functools
import gc
import os
from typing import Any, Callable, NamedTuple


class Registries(NamedTuple):
    fork_hooks: dict[str, list[Callable[[], object]]]  # By os.register_at_fork()'s keywords.
    codec_searches: list[Any]
    codec_error_handlers: dict[str, Any]


@functools.lru_cache(maxsize=None)
def find() -> Registries:
    """Search the heap for the containers that hold known members. It is faster early in a job."""
    markers = {when: lambda: None for when in ("before", "after_in_parent", "after_in_child")}
    os.register_at_fork(**markers)
    members = *markers.values(), encodings.search_function, codecs.strict_errors
    holders = gc.get_referrers(*members)

    def lists_with(member: object) -> list[Any]:
        return [it for it in holders if type(it) is list and id(member) in map(id, it)]

    if not lists_with(encodings.search_function) and gc.get_freeze_count():
        gc.unfreeze()  # The job has called gc.freeze(), which hides objects from the search.
        holders = gc.get_referrers(*members)
        gc.freeze()
    fork_hooks = {when: lists_with(marker)[0] for when, marker in markers.items()}
    for when, hooks in fork_hooks.items():
        hooks.remove(markers[when])
    handlers = [it for it in holders if type(it) is dict and "strict" in it]
    return Registries(fork_hooks, lists_with(encodings.search_function)[0], handlers[0])
