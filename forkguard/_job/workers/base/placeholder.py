"""What a worker gets in place of an object that cannot be copied. Using it is an error."""

from __future__ import annotations

import sys
import traceback
from typing import Any, Mapping, NoReturn

from forkguard.errors import NotCarriedError

CREATE_IN_WORKER = "Create it inside the worker, for example in an initializer or worker_init_fn"
USE_IN_RANK = "Use it in the rank only, and give the worker the result"

user_modules: set[str] = set()  # In a worker, the names of the job's own modules.


def explain(what: str, why: str, remedy: str = CREATE_IN_WORKER) -> str:
    return f"forkguard cannot carry {what} to a worker of the fork server: {why}. {remedy}."


class StickyError(NotCarriedError):
    """Raised again after the job's code has caught and dropped it without naming its class.

    A dataset often skips a bad sample with `except Exception: continue`, which would skip them all.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return NotCarriedError, self.args

    def __del__(self) -> None:
        catcher = self.__traceback__ and self.__traceback__.tb_frame
        if not catcher or catcher.f_globals.get("__name__") not in user_modules:
            return
        is_running = any(frame is catcher for frame, _ in traceback.walk_stack(sys._getframe()))
        if is_running and {"NotCarriedError", "ForkguardError"}.isdisjoint(catcher.f_code.co_names):
            arguments = self.args

            def raise_at_next_line(*_: object) -> Any:
                raise StickyError(*arguments)  # Raising also ends the tracing.

            catcher.f_trace = raise_at_next_line
            sys.settrace(lambda *_: None)


# Tracebacks show the public name.
StickyError.__name__ = StickyError.__qualname__ = NotCarriedError.__name__
StickyError.__module__ = NotCarriedError.__module__


class Placeholder:
    """Stands for an object that was not copied. Any use raises, except reading `known` names."""

    __slots__ = ("__weakref__", "_forkguard_known", "_forkguard_message")

    def __init__(self, message: str, known: Mapping[str, object] | None = None) -> None:
        object.__setattr__(self, "_forkguard_message", message)
        object.__setattr__(self, "_forkguard_known", known or {})

    def __getattr__(self, name: str) -> Any:
        if name in self._forkguard_known:
            return self._forkguard_known[name]
        if name.startswith("__"):  # Python itself probes for these.
            raise AttributeError(self._forkguard_message)
        raise StickyError(self._forkguard_message)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Make isinstance() answer as in the rank, so that the worker takes the same branch."""
        kind = self._forkguard_known.get("__class__")
        return kind if isinstance(kind, type) else Placeholder

    def __repr__(self) -> str:
        return f"<{self._forkguard_message}>"

    def __hash__(self) -> int:
        return id(self)


def _refuse(placeholder: Placeholder, *_arguments: object, **_keywords: object) -> NoReturn:
    raise StickyError(placeholder._forkguard_message)


_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_USES = (
    "call bool len iter next contains getitem setitem delitem setattr enter exit str format int "
    "float index neg abs eq ne lt le gt ge fspath array instancecheck reduce_ex"
)
for _use in (*_USES.split(), *_OPERATORS.split(), *(f"r{name}" for name in _OPERATORS.split())):
    setattr(Placeholder, f"__{_use}__", _refuse)


def get_method(owner: object, name: str) -> object:
    """getattr(), except that a placeholder's method raises only when it is called."""
    if type(owner) is Placeholder:
        return owner._forkguard_known.get(name, owner)
    return getattr(owner, name)


class Constant:
    """A function that always returns the same value, and can be pickled."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __call__(self, *_arguments: object) -> object:
        return self._value
