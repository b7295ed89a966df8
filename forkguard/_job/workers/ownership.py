"""Tells the job's own modules, which are copied to a worker, from libraries, which it imports."""

from __future__ import annotations

import functools
import os
import sys
import types
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_namespace = vars(types.ModuleType)["__dict__"].__get__  # Wakes no lazy module.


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


_verdicts: dict[str, tuple[int, bool]] = {}


def _is_own(name: str, module: object) -> bool:
    if not issubclass(type(module), types.ModuleType):
        return False
    path = _namespace(module).get("__file__")
    return name == "__main__" or (isinstance(path, str) and _is_own_file(name, path))


def own_modules() -> dict[str, dict[str, Any]]:
    """Return each one's namespace, by its name."""
    found = {}
    main = sys.modules["__main__"]
    for name, module in sys.modules.copy().items():
        verdict = _verdicts.get(name)
        if verdict is None or verdict[0] != id(module):
            verdict = _verdicts[name] = id(module), _is_own(name, module)
        if verdict[1] and (module is not main or name == "__main__"):
            found[name] = _namespace(module)
    return found


def half_imported() -> list[str]:
    return [
        name
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), types.ModuleType)
        and getattr(_namespace(module).get("__spec__"), "_initializing", False)
    ]
