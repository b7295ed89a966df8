"""Tells the job's own modules, which are copied to a worker, from libraries, which it imports."""

from __future__ import annotations

import functools
import operator
import os
import sys
import types
from typing import Any

from forkguard._job.workers import instances, stand_ins
from forkguard._job.workers.libraries import scope

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
namespace = vars(types.ModuleType)["__dict__"].__get__  # Wakes no lazy module.


@functools.lru_cache(maxsize=None)
def _holds_installed_packages(directory: str) -> bool:
    """As after `pip install --target`."""
    try:
        return directory != sys.path[0] and any(
            name.endswith(".dist-info") for name in os.listdir(directory)
        )
    except OSError:
        return False


@functools.lru_cache(maxsize=None)
def _is_own_file(name: str, path: str) -> bool:
    if (
        "/site-packages/" in path
        or "/dist-packages/" in path
        or path.startswith(_STANDARD_LIBRARY)
        or not path.endswith((".py", ".pyc"))
        or name.partition(".")[0] in ("forkguard", "sitecustomize")
        or not os.path.isfile(path)
    ):
        return False
    depth = name.count(".") + 1 + os.path.basename(path).startswith("__init__.")
    return not _holds_installed_packages(path.rsplit(os.sep, depth)[0])


def is_standard(name: Any) -> bool:
    """Say whether a module is part of Python."""
    path = getattr(sys.modules.get(str(name).partition(".")[0]), "__file__", None) or ""
    return "-packages/" not in path and (not path or path.startswith(_STANDARD_LIBRARY))


def is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)


def is_named(module: object, name: str) -> bool:
    """Tell a module's own entry in sys.modules from an alias, or from a mock."""
    members = namespace(module) if is_module(module) else {}
    return name in (members.get("__name__"), getattr(members.get("__spec__"), "name", None))


def is_own(name: str, module: object) -> bool:
    if module is sys.modules.get("__main__"):
        return name == "__main__"
    path = is_named(module, name) and namespace(module).get("__file__")
    return isinstance(path, str) and _is_own_file(name, path)


def is_half_imported(module: object) -> bool:
    spec = is_module(module) and namespace(module).get("__spec__")
    return bool(getattr(spec, "_initializing", False))


def half_imported_libraries() -> list[str]:
    modules = sys.modules.copy().items()
    return [name for name, it in modules if is_half_imported(it) and not is_own(name, it)]


def _is_python(name: str, members: dict[str, Any]) -> bool:
    if path := members.get("__file__"):
        return str(path).endswith((".py", ".pyc"))
    natives = (
        it
        for it in list(members.values())
        if type(it) is types.BuiltinFunctionType
        or (issubclass(type(it), type) and instances.native_base(it) is it)
    )
    return all(it.__module__ != name for it in natives)


class Modules:
    """Follows sys.modules, at the cost of what is new in it."""

    def __init__(self) -> None:
        self.own: dict[str, dict[str, Any]] = {}  # Namespaces, by module.
        # What every process has under the same module and name, by id.
        self.named: dict[int, tuple[str, str]] = {}
        self._loaded: dict[str, Any] = {}
        self._kept_alive: dict[int, object] = {}

    def _name(self, value: object, module: str, member: str) -> None:
        self._kept_alive[id(value)] = value
        self.named[id(value)] = module, member

    def _take_as_own(self, name: str, module: object) -> None:
        self.own[name] = namespace(module)
        self._name(module, name, "")

    def refresh(self) -> dict[str, Any]:
        """Return the entries that are new or replaced."""
        before, self._loaded = self._loaded, sys.modules.copy()
        fresh = {}
        if list(before) != list(self._loaded) or any(
            map(operator.is_not, before.values(), self._loaded.values())
        ):
            fresh = {
                name: it for name, it in self._loaded.items() if before.get(name, self) is not it
            }
        for name in [name for name in self.own if name in fresh or name not in self._loaded]:
            members = self.own.pop(name)
            self.named.pop(id(members), None)
            self.named.pop(id(before[name]), None)
        for name, module in fresh.items():
            if is_own(name, module):
                self._take_as_own(name, module)
            elif is_module(module) and stand_ins.covers(name):
                self._name(module, name, "")
            if name in self.own or is_named(module, name):
                self._name(namespace(module), name, "__dict__")
        for place in scope.per_process_objects():
            self._name(*place)
        return fresh

    def is_for_the_server(self, name: str) -> bool:
        """It must not run the job's code again, nor load what the rank loads lazily."""
        module, parent = self._loaded.get(name), name.rpartition(".")[0]
        if name in self.own or id(module) in self.named or is_half_imported(module):
            return False
        is_lazy = type(module).__module__ == "importlib.util"
        return (
            not is_lazy
            and not stand_ins.covers(name)
            and (not parent or self.is_for_the_server(parent))
        )

    def adopt(self, name: str) -> None:
        """The server cannot import it. If it is Python, it is copied as if it were the job's."""
        module = self._loaded.get(name)
        is_plain = type(module) is types.ModuleType and is_named(module, name)
        is_left_out = stand_ins.covers(name) or scope.is_per_process(name)
        if is_plain and not is_left_out and _is_python(name, namespace(module)):
            self._take_as_own(name, module)
