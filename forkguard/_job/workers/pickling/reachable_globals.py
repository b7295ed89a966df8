"""Finds the globals of user modules that a worker's code can name, so that no other is copied."""

from __future__ import annotations

import functools
import gc
import sys
import traceback
import types
from typing import Any, Callable, Container

from forkguard._job.workers.base.introspection import CONSTANTS

_DATA = CONSTANTS | {range, list, tuple, set, frozenset, dict}
_SMALL_BYTES = 1 << 15
_READ_ANY_GLOBAL = {"globals", "eval", "exec", "__globals__"}
_READ_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__"}
_GLOBAL_OPCODES = ("LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


def _nested_code(code: types.CodeType) -> list[types.CodeType]:
    return [it for it in code.co_consts if isinstance(it, types.CodeType)]


@functools.lru_cache(maxsize=None)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Return every name that the code may look up: as a global, an attribute or by a string."""
    strings = (it for it in code.co_consts if isinstance(it, str))
    return frozenset(code.co_names).union(strings, *map(names_in, _nested_code(code)))


@functools.lru_cache(maxsize=None)
def globals_in(code: types.CodeType) -> frozenset[str]:
    """Return only the globals that the code looks up. This is much slower than names_in()."""
    import dis

    names = (it.argval for it in dis.get_instructions(code) if it.opname in _GLOBAL_OPCODES)
    return frozenset(names).union(*map(globals_in, _nested_code(code)))


def _is_small_data(value: object) -> bool:
    level, size = [value], 0
    while level and set(map(type, level)) <= _DATA:
        size += sum(map(sys.getsizeof, level))
        if size > _SMALL_BYTES:
            return False
        level = gc.get_referents(*level)
    return not level


class ReachableGlobals:
    """The pickler reports the functions that it copies, and take() returns what they need."""

    def __init__(self, namespaces: dict[str, dict[str, Any]]) -> None:
        self.unreached = {module: dict(namespace) for module, namespace in namespaces.items()}
        self._namespaces = namespaces
        self._modules = {id(namespace): module for module, namespace in namespaces.items()}
        self._reached: dict[str, dict[str, Any]] = {}
        self._names: set[str] = set()
        self._is_main_exposed = False  # Whether code can read __main__'s globals as attributes.
        for values in self.unreached.values():
            values.pop("__builtins__", None)

    def module_of(self, function: types.FunctionType) -> str | None:
        return self._modules.get(id(function.__globals__))

    def _add(self, module: str, names: Container[str] | None = None) -> None:
        """Without names, add all the module's globals."""
        values = self.unreached[module]
        for name in [name for name in values if names is None or name in names]:
            self._reached.setdefault(module, {})[name] = values.pop(name)

    def add_values(self, is_wanted: Callable[[Any], bool]) -> None:
        for module, values in self.unreached.items():
            self._add(module, {name for name, value in values.items() if is_wanted(value)})

    def add_cheap_values(self) -> None:
        self.add_values(lambda it: issubclass(type(it), types.ModuleType) or _is_small_data(it))
        for module in self.unreached:
            self._add(module, ("__spec__", "__getattr__"))

    def add_code(self, code: types.CodeType, module: str) -> None:
        names = names_in(code)
        self._names |= names
        if not names.isdisjoint(_READ_ANY_GLOBAL) and (
            "__globals__" in names or not globals_in(code).isdisjoint(_READ_ANY_GLOBAL)
        ):
            self._add(module)
        if not names.isdisjoint(_READ_ANY_ATTRIBUTE):
            for name in names:
                value = self._namespaces[module].get(name)
                other = value.__name__ if type(value) is types.ModuleType else name
                if other in self.unreached:
                    self._add(other)
            if "modules" in names:  # getattr(sys.modules[__name__], ...)
                self._add(module)
        self._is_main_exposed |= "__main__" in names or "modules" in names
        # Be exact in the script: its big objects often share a name, like `data`, with attributes.
        if module == "__main__" and not names.isdisjoint(self.unreached[module]):
            self._add(module, globals_in(code))

    def add_reference(self, module: str, member: str) -> None:
        """The worker gets a reference to a module, or with `__dict__` to its namespace."""
        self._is_main_exposed |= module == "__main__"
        if member == "__dict__" and module in self.unreached:
            self._add(module)

    def add_all_functions(self) -> None:
        """dill can send any function to a running worker, and sends none of its globals."""
        for innermost in sys._current_frames().values():  # Running code can still make functions.
            for frame, _ in traceback.walk_stack(innermost):
                if module := self._modules.get(id(frame.f_globals)):
                    for code in _nested_code(frame.f_code):
                        self.add_code(code, module)
        for holder in gc.get_referrers(*self._namespaces.values()):
            if type(holder) is types.FunctionType and (module := self.module_of(holder)):
                self.add_code(holder.__code__, module)

    def take(self) -> dict[str, dict[str, Any]]:
        """Return the globals that have been reached since the last call, by module."""
        for module in self.unreached:
            if module != "__main__" or self._is_main_exposed:
                self._add(module, self._names)
        reached, self._reached = self._reached, {}
        return reached
