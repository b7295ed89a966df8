"""Tells user modules, which are copied to a worker, from libraries, which the server imports."""

from __future__ import annotations

import functools
import os
import sys
import types
from typing import Any

from forkguard._job.workers.base import c_api
from forkguard._job.workers.base.introspection import native_base
from forkguard._job.workers.base.packages import package_of
from forkguard._job.workers.process import fabric_stubs, per_process
from forkguard._util.files import list_directory

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_get_namespace = vars(types.ModuleType)["__dict__"].__get__


def namespace(module: object) -> dict[str, Any]:
    """Return {} for what is not a module. vars() would make a lazy module load itself."""
    return _get_namespace(module) if issubclass(type(module), types.ModuleType) else {}


def is_python_file(path: object) -> bool:
    return type(path) is str and path.endswith((".py", ".pyc"))


@functools.lru_cache(maxsize=None)
def _holds_installed_packages(directory: str) -> bool:
    """Whether this is a directory that `pip install --target` has filled."""
    names = list_directory(directory) if directory != sys.path[0] else []
    return any(name.endswith(".dist-info") for name in names)


@functools.lru_cache(maxsize=None)
def _is_user_file(name: str, path: str) -> bool:
    if (
        "/site-packages/" in path
        or "/dist-packages/" in path
        or path.startswith(_STANDARD_LIBRARY)
        or package_of(name) in ("forkguard", "sitecustomize")
        or not os.path.isfile(path)
    ):
        return False
    depth = name.count(".") + 1 + os.path.basename(path).startswith("__init__.")
    return not _holds_installed_packages(path.rsplit(os.sep, depth)[0])


def is_standard(name: object) -> bool:
    """Say whether a module is part of Python."""
    path = namespace(sys.modules.get(package_of(name))).get("__file__") or ""
    return "-packages/" not in path and (not path or path.startswith(_STANDARD_LIBRARY))


def is_named(module: object, name: str) -> bool:
    """Say whether an entry of sys.modules is the module of that name, not an alias or a mock."""
    members = namespace(module)
    return name in (members.get("__name__"), getattr(members.get("__spec__"), "name", None))


def is_user_module(name: str, module: object) -> bool:
    if module is sys.modules.get("__main__"):
        return name == "__main__"
    path = namespace(module).get("__file__")
    return is_python_file(path) and is_named(module, name) and _is_user_file(name, path)


def _is_being_imported(module: object) -> bool:
    return bool(getattr(namespace(module).get("__spec__"), "_initializing", False))


def libraries_being_imported() -> list[str]:
    entries = sys.modules.copy().items()
    return [name for name, it in entries if _is_being_imported(it) and not is_user_module(name, it)]


def _is_written_in_python(name: str, members: dict[str, Any]) -> bool:
    if path := members.get("__file__"):
        return is_python_file(path)
    natives = (
        it
        for it in list(members.values())
        if type(it) is types.BuiltinFunctionType
        or (issubclass(type(it), type) and native_base(it) is it)
    )
    return all(it.__module__ != name for it in natives)


class ModuleTracker:
    """Classifies each entry of sys.modules once, as the user's or a library's."""

    def __init__(self) -> None:
        self.user: dict[str, dict[str, Any]] = {}  # The namespaces of user modules, by name.
        # By id(), the objects that a worker looks up by a module and a name. "" is the module.
        self.named: dict[int, tuple[str, str]] = {}
        self._loaded: dict[str, Any] = {}

    def _add_name(self, value: object, module: str, member: str) -> None:
        c_api.keep_alive(value)  # Or another object could get its id().
        self.named[id(value)] = module, member

    def _add_user_module(self, name: str, module: object) -> None:
        self.user[name] = namespace(module)
        self._add_name(module, name, "")

    def refresh(self) -> dict[str, Any]:
        """Return the entries of sys.modules that are new or replaced."""
        before, self._loaded = self._loaded, sys.modules.copy()
        fresh = {name: it for name, it in self._loaded.items() if before.get(name, self) is not it}
        for name in [name for name in self.user if name in fresh or name not in self._loaded]:
            self.named.pop(id(self.user.pop(name)), None)
            self.named.pop(id(before[name]), None)
        for name, module in fresh.items():
            if is_user_module(name, module):
                self._add_user_module(name, module)
            elif namespace(module) and fabric_stubs.is_stubbed(name):
                self._add_name(module, name, "")
            if name in self.user or is_named(module, name):
                self._add_name(namespace(module), name, "__dict__")
        for place in per_process.objects():
            self._add_name(*place)
        return fresh

    def may_server_import(self, name: str) -> bool:
        """The server must not run the job's code again, nor load what the rank loads lazily."""
        module, parent = self._loaded.get(name), name.rpartition(".")[0]
        return not (
            name in self.user
            or id(module) in self.named
            or _is_being_imported(module)
            or type(module).__module__ == "importlib.util"  # LazyLoader's class.
            or fabric_stubs.is_stubbed(name)
            or (parent and not self.may_server_import(parent))
        )

    def treat_as_user_module(self, name: str) -> None:
        """Copy a library that the server failed to import, or that the rank has imported twice."""
        module = self._loaded.get(name)
        is_plain = type(module) is types.ModuleType and is_named(module, name)
        is_excluded = fabric_stubs.is_stubbed(name) or per_process.includes(name)
        if is_plain and not is_excluded and _is_written_in_python(name, namespace(module)):
            self._add_user_module(name, module)
