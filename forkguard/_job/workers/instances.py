"""Rebuilds the instances that pickle would trip over by running their code too early."""

from __future__ import annotations

import collections
from typing import Any

from forkguard._job.workers.definitions import Reduction, with_state

_MAPPINGS = (collections.defaultdict, collections.OrderedDict, collections.Counter)


def _set_state(instance: object, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        object.__getattribute__(instance, "__dict__").update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(instance, name, value)


def with_direct_state(kind: type, reduction: Any) -> Any:
    """pickle asks an empty instance for __setstate__, and a wrapper's __getattr__ then fails."""
    has_plain_state = isinstance(reduction, tuple) and 3 <= len(reduction) <= 5
    if not has_plain_state or not hasattr(kind, "__getattr__") or hasattr(kind, "__setstate__"):
        return reduction
    return (*(*reduction, None, None)[:5], _set_state)


def _new_mapping(base: Any, kind: type) -> object:
    return base.__new__(kind)


def _fill_mapping(mapping: Any, state: tuple[Any, ...]) -> None:
    base, items, attributes, factory = state
    _set_state(mapping, attributes)
    if factory is not None:
        mapping.default_factory = factory
    for key, value in items:
        base.__setitem__(mapping, key, value)


def reduce_mapping(value: Any) -> Reduction | None:
    """Their own reductions call a subclass's __init__ with the base's arguments."""
    kind = type(value)
    for base in _MAPPINGS:
        if kind is not base and issubclass(kind, base) and kind.__reduce__ is base.__reduce__:
            factory = value.default_factory if base is collections.defaultdict else None
            state = base, list(base.items(value)), getattr(value, "__dict__", None), factory
            return with_state(_new_mapping, (base, kind), _fill_mapping, state)
    return None
