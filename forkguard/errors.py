"""forkguard's exceptions."""

from __future__ import annotations

TYPE_CHECKING = False  # Importing typing would slow down every Python that imports this.
if TYPE_CHECKING:
    from forkguard.records.sites import ForkEvent


class ForkguardError(Exception):
    """The base of every error that forkguard raises. Its text is meant for the user."""


class SettingError(ForkguardError, ValueError):
    """A flag, argument, variable or configuration file holds something that forkguard rejects."""


class InputError(ForkguardError):
    """A file or directory that the user named cannot be read."""


class CommandError(ForkguardError):
    """The command cannot be started. `status` is the one that env(1) would exit with."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class NotCarriedError(ForkguardError):
    """A worker from the fork server needs an object that could not be copied from its rank."""

    __module__ = "forkguard"


class UnsafeForkError(ForkguardError, RuntimeError):
    """forkguard refused a dangerous fork, or an exec that would break the job.

    It is deliberately not an OSError: ctypes.util.find_library, platform and others swallow those.
    """

    __module__ = "forkguard"

    def __init__(self, message: str = "", event: ForkEvent | None = None) -> None:
        super().__init__(message)
        self.event = event
