"""What a worker holds in place of an object that could not be carried to it."""

from __future__ import annotations

from typing import Any, Mapping, NoReturn

from forkguard.errors import NotCarriedError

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
        raise NotCarriedError(self._forkguard_message)

    def __repr__(self) -> str:
        return f"<{self._forkguard_message}>"

    def __hash__(self) -> int:
        return id(self)


def _refuse(absent: Absent, *_arguments: object, **_keywords: object) -> NoReturn:
    raise NotCarriedError(absent._forkguard_message)


_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_USES = (
    "call bool len iter next contains getitem setitem delitem setattr enter exit str format int "
    "float index neg abs eq ne lt le gt ge fspath array instancecheck reduce_ex"
)
for _use in (*_USES.split(), *_OPERATORS.split(), *(f"r{name}" for name in _OPERATORS.split())):
    setattr(Absent, f"__{_use}__", _refuse)


def attribute_of(owner: object, name: str) -> object:
    """An absent object's method is absent too, and no error until it is called."""
    if isinstance(owner, Absent):
        return owner._forkguard_known.get(name, owner)
    return getattr(owner, name)


class Answer:
    """A query function that returns what it returned in the rank."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __call__(self) -> object:
        return self._value
