"""The names of record files, which csrc/output/records.c makes.

A name holds the run and the writer, so that a reader need not open the files of other runs.
"""

from __future__ import annotations

import re
from os import scandir  # Bound now: a test under the pytest plugin may mock os.scandir.
from typing import Iterator, NamedTuple

_NAME = re.compile(
    r"(?:(?P<run>[\w-]+)\+)?"
    r"(?:(?P<host>.*)-(?:(?P<pid>\d{1,9})-(?P<time>\d+)"
    r"|unlisted(?=\.count)|user(?P<user>\d+)(?=\.moved))"
    r"|unguarded-[0-9a-f]{16})\.(?P<extension>jsonl|lines|lost|count|moved)",
    re.ASCII,
)


class Name(NamedTuple):
    text: str
    extension: str
    run: str | None  # None for a file from an early version.
    host: str | None
    pid: int | None
    time: float  # When the file was created, or 0.
    user: int | None  # The uid of a .moved file: see user_directories.py.


def parse(text: str) -> Name | None:
    """Return None for a file that is not ours."""
    match = _NAME.fullmatch(text)
    if not match:
        return None
    pid, user = (int(match[key]) if match[key] else None for key in ("pid", "user"))
    time = int(match["time"] or 0) / 1e6
    return Name(text, match["extension"], match["run"], match["host"], pid, time, user)


def run_in(text: str) -> str | None:
    name = parse(text)
    return name.run if name else None


def in_name(run_id: str) -> str:
    return re.sub(rb"[^A-Za-z0-9-]", b"_", run_id.encode(errors="replace")).decode()


def of_run(directory: str, run_id: str, since: float) -> Iterator[Name]:
    """Yield a run's files, including those with no run in their name that date from `since`."""
    own, earliest = f"{in_name(run_id)}+", str(int(since * 1e6))
    with scandir(directory) as entries:
        # Filter before parsing, for speed. Timestamps have equal lengths, so they compare as text.
        for text in (entry.name for entry in entries):
            if text.startswith(own) or ("+" not in text and text.rpartition("-")[2] >= earliest):
                name = parse(text)
                if name and (name.run or name.time >= since):
                    yield name
