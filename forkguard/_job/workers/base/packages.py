"""Looks at the job's modules without importing them."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MULTIPROCESSING = ("multiprocessing", "multiprocess")  # The second is a copy that uses dill.


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_multiprocessing(module_name: object) -> bool:
    return package_of(module_name) in MULTIPROCESSING


def multiprocessing_modules(submodule: str) -> list[Any]:
    """Return that submodule of each multiprocessing package, where it has been imported."""
    names = (f"{package}.{submodule}" for package in MULTIPROCESSING)
    return [sys.modules[name] for name in names if name in sys.modules]
