"""Writes the few records that come from a command of ours and not from the shim."""

from __future__ import annotations

import json
import os
import time
from typing import Iterable

from forkguard.records.runs import Run, layout, names


def make_record(kind: str, **fields: object) -> dict[str, object]:
    now = time.time_ns() // 1000
    writer = {"host": os.uname().nodename, "pid": os.getpid()}
    return {"type": kind, "time_us": now, "format": layout.RECORD_FORMAT, **writer, **fields}


def write_observations(run: Run, records: Iterable[dict[str, object]]) -> None:
    """The "observer" header keeps this process from being counted as part of the job."""
    write_records(run, [make_record("observer", run=run.id), *records])


def write_records(run: Run, records: Iterable[dict[str, object]], extension: str = "jsonl") -> None:
    """Write them to a new file in the run's directory."""
    host, now = os.uname().nodename.replace("/", "_"), time.time_ns() // 1000
    name = f"{names.in_name(run.id)}+{host}-{os.getpid()}-{now}.{extension}"
    path = os.path.join(run.directory, name)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "w") as file:
            file.write("".join(f"{json.dumps(record)}\n" for record in records))
    except OSError:  # On a full disk, a report would complain of the empty file.
        if not os.path.getsize(path):
            os.unlink(path)
        raise
