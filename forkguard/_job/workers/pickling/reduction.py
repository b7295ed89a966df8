"""Builds the tuples that __reduce__ returns. The functions named in them run in the worker."""

from __future__ import annotations

from typing import Any, Callable, Tuple

from forkguard._job.workers.base import introspection
from forkguard._job.workers.base.placeholder import CREATE_IN_WORKER, Placeholder, explain

Reduction = Tuple[Any, ...]
Reducer = Callable[[Any], Any]
PROTOCOL = 5

# In a worker: calls to make once everything is unpickled, each with a name for error messages.
deferred: list[tuple[str, Callable[..., object], tuple[Any, ...]]] = []


def defer(what: str, function: Callable[..., object], *arguments: object) -> None:
    deferred.append((what, function, arguments))


class CannotCopy(Exception):
    """Raised by a reducer. The worker gets a placeholder, whose error gives the reason."""

    def __init__(self, why: str, remedy: str = CREATE_IN_WORKER) -> None:
        super().__init__(why)
        self.remedy = remedy


def with_state(create: Any, arguments: tuple[Any, ...], fill: Any, state: object) -> Reduction:
    """Unlike the arguments, the state may refer back to the object."""
    return create, arguments, state, None, None, fill


def _set_state(instance: Any, state: Any) -> None:
    """As pickle does, except that pickle would run __getattr__ on the empty instance."""
    if introspection.find_member(type(instance), "__setstate__"):
        instance.__setstate__(state)
    else:
        for attributes in state if isinstance(state, tuple) else (state,):
            introspection.set_attributes(instance, attributes or {})


def _fill(instance: object, state: tuple[Any, ...]) -> None:
    set_state, given, attributes = state
    if type(instance) is not Placeholder:
        if given is not None:
            set_state(instance, given)
        introspection.set_attributes(instance, attributes)


def with_attributes(reduction: Reduction, attributes: dict[str, Any]) -> Reduction:
    """Make a class's own reduction also set these attributes, which it may leave out."""
    if not attributes and len(reduction) == 2:
        return reduction
    create, arguments, state, items, pairs, set_state = (*reduction, *[None] * 4)[:6]
    return create, arguments, (set_state or _set_state, state, attributes), items, pairs, _fill


def _try_create(name: str, create: Any, arguments: tuple[Any, ...]) -> object:
    try:
        return create(*arguments)
    except Exception as error:
        return Placeholder(explain(f"a {name}", f"rebuilding it raised {error!r}"))


def or_placeholder(reduction: Reduction, kind: type) -> Reduction:
    """Make a result of with_attributes() give a placeholder if creating the object fails."""
    return (_try_create, (kind.__qualname__, *reduction[:2]), *reduction[2:])
