"""Names the line and the rank whose fork breaks an MPI, Horovod or NCCL job.

PYTEST_DONT_REWRITE: without this, pytest warns that a guarded Python imported the package first.
"""

from __future__ import annotations

from forkguard.errors import ForkguardError, NotCarriedError, SettingError, UnsafeForkError

__version__ = "0.1.0"

__all__ = [
    "Assessment",
    "ForkEvent",
    "ForkguardError",
    "Frame",
    "LostThreads",
    "NotCarriedError",
    "SettingError",
    "UnsafeForkError",
    "allow",
    "check",
    "events",
    "expect_wait",
    "guard",
    "install",
    "mark_hazard",
    "uninstall",
]

TYPE_CHECKING = False  # Importing typing would slow the start of every guarded Python.
if TYPE_CHECKING:
    from forkguard._job.api import (
        allow,
        check,
        events,
        expect_wait,
        guard,
        install,
        mark_hazard,
        uninstall,
    )
    from forkguard.records.sites import Assessment, ForkEvent, Frame, LostThreads
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'forkguard' has no attribute {name!r}")
        from importlib import import_module

        module = "forkguard.records.sites" if name[0].isupper() else "forkguard._job.api"
        return getattr(import_module(module), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
