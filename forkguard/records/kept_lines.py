"""Keeps the source lines of a run's native frames with the run, so that a rebuild loses none."""

from __future__ import annotations

import contextlib
import json
from typing import NamedTuple

from forkguard._util.files import read
from forkguard.records.runs import Run, layout
from forkguard.records.runs.writing import make_record, write_records
from forkguard.records.sites import NativeFrame, required

_LARGEST_FILE = 16 << 20


class _Line(NamedTuple):
    built: float  # It holds for frames that were seen between these two times.
    kept: float
    place: tuple[str, int]


_loaded: dict[tuple[str, int], list[_Line]] = {}
_unsaved: dict[tuple[str, int], tuple[float, tuple[str, int]]] = {}


def add(frame: NativeFrame, built: float, place: tuple[str, int]) -> None:
    _unsaved[frame.library, frame.offset] = built, place


def find(frame: NativeFrame, seen_at: float) -> tuple[str, int] | None:
    lines = _loaded.get((frame.library, frame.offset), ())
    return next((line.place for line in lines if line.built <= seen_at <= line.kept), None)


def save(run: Run) -> None:
    """Write the lines that this process has looked up since the last call."""
    records = [
        make_record(
            "line", library=library, offset=offset, built_us=int(built * 1e6), file=file, line=line
        )
        for (library, offset), (built, (file, line)) in _unsaved.items()
    ]
    _unsaved.clear()
    with contextlib.suppress(OSError):
        if records:
            write_records(run, records, "lines")


def load(path: str) -> None:
    """A line is optional, so a damaged record is skipped."""
    for text in read(path, _LARGEST_FILE).splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            record = json.loads(text)
            if required(record, "format", int) <= layout.RECORD_FORMAT:
                built, kept = (required(record, key, int) / 1e6 for key in ("built_us", "time_us"))
                place = required(record, "file", str), required(record, "line", int)
                key = required(record, "library", str), required(record, "offset", int)
                _loaded.setdefault(key, []).append(_Line(built, kept, place))
