"""The command of --on-finding, and the variable that takes it into the job."""

from __future__ import annotations

import os

VARIABLE = "FORKGUARD_HOOK"  # Its value is in hex, which every launcher passes on unchanged.
OFF = "off"


class Hook:
    def __init__(self, command: str, directory: str) -> None:
        self.command = command  # for /bin/sh
        self.directory = directory  # where it was given, since the job may change its own

    def encoded(self) -> str:
        return os.fsencode(f"{self.directory}\0{self.command}").hex()


def inherited() -> Hook | str | None:
    """Return OFF if an outer command has switched it off, and None if it has said nothing."""
    text = os.environ.get(VARIABLE)
    try:
        directory, command = os.fsdecode(bytes.fromhex(text or "")).split("\0")
    except ValueError:
        return OFF if text else None
    return Hook(command, directory)
