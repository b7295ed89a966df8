"""What a worker holds in place of an object that could not be carried to it."""

from __future__ import annotations

from typing import Any, Mapping, NoReturn

from forkguard._job.workers.swallowing import refusal

MAKE_IT_THERE = "Create it inside the worker, for example in an initializer or worker_init_fn"
USE_IT_IN_THE_RANK = "Use it in the rank only, and give the worker the result"


def explain(what: str, why: str, remedy: str) -> str:
    return f"forkguard cannot carry {what} to a worker of the fork server: {why}. {remedy}."


class Absent:
    """Harmless to hold. Any use raises, but for the attributes whose values came along."""

    __slots__ = ("__weakref__", "_forkguard_known", "_forkguard_message")

    def __init__(self, message: str, known: Mapping[str, object] | None = None) -> None:
        object.__setattr__(self, "_forkguard_message", message)
        object.__setattr__(self, "_forkguard_known", known or {})

    def __getattr__(self, name: str) -> Any:
        if name in self._forkguard_known:
            return self._forkguard_known[name]
        if name.startswith("__"):  # Python itself probes for these.
            raise AttributeError(self._forkguard_message)
        raise refusal(self._forkguard_message)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """isinstance() must not send the worker down another branch."""
        kind = self._forkguard_known.get("__class__")
        return kind if isinstance(kind, type) else Absent

    def __repr__(self) -> str:
        return f"<{self._forkguard_message}>"

    def __hash__(self) -> int:
        return id(self)


def _refuse(absent: Absent, *_arguments: object, **_keywords: object) -> NoReturn:
    raise refusal(absent._forkguard_message)


_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_USES = (
    "call bool len iter next contains getitem setitem delitem setattr enter exit str format int "
    "float index neg abs eq ne lt le gt ge fspath array instancecheck reduce_ex"
)
for _use in (*_USES.split(), *_OPERATORS.split(), *(f"r{name}" for name in _OPERATORS.split())):
    setattr(Absent, f"__{_use}__", _refuse)


def attribute_of(owner: object, name: str) -> object:
    """An absent object's method is absent too, and no error until it is called."""
    if type(owner) is Absent:
        return owner._forkguard_known.get(name, owner)
    return getattr(owner, name)


def _create(message: str, create: Any, arguments: tuple[Any, ...]) -> object:
    try:
        return create(*arguments)
    except Exception as error:
        return Absent(f"{message} ({error!r})")


def _fill(instance: object, state: tuple[Any, Any]) -> None:
    if type(instance) is not Absent:
        state[0](instance, state[1])


def unless_it_fails(kind: type, reduction: tuple[Any, ...], set_state: Any) -> tuple[Any, ...]:
    """Return a reduction that gives an Absent where the given one would raise."""
    create, arguments, state, items, pairs, fill = (*reduction, *[None] * 4)[:6]
    message = explain(f"a {kind.__qualname__}", "it cannot be rebuilt", MAKE_IT_THERE)
    state = None if state is None else (fill or set_state, state)
    return _create, (message, create, arguments), state, items, pairs, _fill


class Answer:
    """A query function that returns what it returned in the rank."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __call__(self) -> object:
        return self._value
