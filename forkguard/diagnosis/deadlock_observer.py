"""Looks for deadlocked children among this process's descendants, through the shim."""

from __future__ import annotations

import ctypes
import json
import os
from typing import Any

from forkguard import installation
from forkguard.records.runs import Run

_OnRecord = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class Observer:
    def __init__(self, run: Run) -> None:
        path = os.path.join(installation.package_directory() or "", installation.SHIM_NAME)
        self._look = ctypes.CDLL(path).forkguard_look_for_deadlocks
        self._lines: list[bytes] = []
        self._arguments = os.fsencode(run.directory), run.id.encode(), _OnRecord(self._lines.append)

    def look(self) -> list[dict[str, Any]]:
        """Return the new records. The shim's own lines go to the standard error."""
        self._lines.clear()
        self._look(*self._arguments)
        return [json.loads(line) for line in self._lines]
