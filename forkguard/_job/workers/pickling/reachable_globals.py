"""Which globals of the job's own modules a worker can reach, so that no other is copied."""

from __future__ import annotations

import gc
import sys
import types
from typing import Any, Iterator

from forkguard._job.workers.definitions import globals_in, names_in

_ATOMS = {type(None), bool, int, float, complex, range}
_CONTAINERS = {list, tuple, set, frozenset}
_SMALL = 200  # Items; 64 characters count as one.
_LOOK_UP_ANYTHING = {"globals", "eval", "exec", "__globals__"}
_LOOK_INTO_MODULES = {"getattr", "vars", "__dict__"}


def _is_small(value: object) -> bool:
    room, waiting = _SMALL, [value]
    while waiting and room >= 0:
        item: Any = waiting.pop()
        kind = type(item)
        if kind is str or kind is bytes:
            room -= len(item) // 64
        elif kind is dict or kind in _CONTAINERS:
            room -= len(item)
            if room >= 0:
                waiting += [*item, *item.values()] if kind is dict else item
        elif kind not in _ATOMS:
            return False
    return room >= 0


def _frames() -> Iterator[types.FrameType]:
    for innermost in sys._current_frames().values():
        frame: types.FrameType | None = innermost
        while frame:
            yield frame
            frame = frame.f_back


class Reach:
    def __init__(self, namespaces: dict[str, dict[str, Any]]) -> None:
        self.left = {module: dict(namespace) for module, namespace in namespaces.items()}
        self._namespaces = namespaces
        self._homes = {id(namespace): module for module, namespace in namespaces.items()}
        self._due: dict[str, dict[str, Any]] = {}
        self._names: set[str] = set()
        self._is_main_exposed = False
        for values in self.left.values():
            values.pop("__builtins__", None)

    def home_of(self, function: types.FunctionType) -> str | None:
        return self._homes.get(id(function.__globals__))

    def _want(self, module: str, names: Any) -> None:
        left = self.left[module]
        for name in [name for name in left if name in names]:
            self._due.setdefault(module, {})[name] = left.pop(name)

    def want_values(self, is_wanted: Any) -> None:
        for module, left in self.left.items():
            self._want(module, {name for name, value in left.items() if is_wanted(value)})

    def want_cheap(self) -> None:
        self.want_values(lambda it: issubclass(type(it), types.ModuleType) or _is_small(it))
        for module in self.left:
            self._want(module, ("__spec__", "__getattr__"))

    def note_function(self, function: types.FunctionType, home: str) -> None:
        self._note_code(function.__code__, home)

    def _note_code(self, code: types.CodeType, home: str) -> None:
        names = names_in(code)
        self._names |= names
        if not names.isdisjoint(_LOOK_UP_ANYTHING):
            exact = globals_in(code)
            if not exact.isdisjoint(_LOOK_UP_ANYTHING) or "__globals__" in names:
                self._want(home, self.left[home])
        if not names.isdisjoint(_LOOK_INTO_MODULES):
            for name in names:
                value = self._namespaces[home].get(name)
                module = value.__name__ if type(value) is types.ModuleType else name
                if module in self.left:
                    self._want(module, self.left[module])
            if "modules" in names:
                self._want(home, self.left[home])
        self._is_main_exposed |= "__main__" in names or "modules" in names
        # The script's big objects often share a name with an attribute, such as `data`.
        if home == "__main__" and not names.isdisjoint(self.left[home]):
            self._want(home, globals_in(code))

    def note_exposed(self, module: str, member: str) -> None:
        """The worker gets a module itself, or with `__dict__` its namespace."""
        self._is_main_exposed |= module == "__main__"
        if member == "__dict__" and module in self.left:
            self._want(module, self.left[module])

    def note_functions_sent_later(self) -> None:
        """dill sends any function by value, and leaves its globals behind."""
        for frame in _frames():  # These can still make functions.
            if module := self._homes.get(id(frame.f_globals)):
                for constant in frame.f_code.co_consts:
                    if isinstance(constant, types.CodeType):
                        self._note_code(constant, module)
        for holder in gc.get_referrers(*self._namespaces.values()):
            if type(holder) is types.FunctionType and (home := self.home_of(holder)):
                self.note_function(holder, home)

    def take_due(self) -> dict[str, dict[str, Any]]:
        for module in self.left:
            if module != "__main__" or self._is_main_exposed:
                self._want(module, self._names)
        due, self._due = self._due, {}
        return due
