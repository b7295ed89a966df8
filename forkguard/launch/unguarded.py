"""Leaves word in the records of a command that the shim cannot enter."""

from __future__ import annotations

import contextlib
import json
import os
import time

from forkguard.records.runs import Run

RECORD_FORMAT = 1


def record(run: Run, program: str, reason: str) -> None:
    now, host = time.time_ns() // 1000, os.uname().nodename
    line = {
        "type": "unguarded",
        "time_us": now,
        "format": RECORD_FORMAT,
        "run": run.id,
        "host": host,
        "pid": os.getpid(),
        "program": program,
        "reason": reason,
    }
    name = f"{host.replace('/', '_')}-{os.getpid()}-{now}.jsonl"
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with contextlib.suppress(OSError):  # The user has been told on standard error too.
        descriptor = os.open(os.path.join(run.directory, name), flags, 0o600)
        with open(descriptor, "w") as file:
            file.write(json.dumps(line) + "\n")
