"""How long a job had been silent when Slurm stopped it, by the dates on its last lines."""

from __future__ import annotations

import contextlib
import re
from datetime import datetime
from typing import Iterator

from forkguard.diagnosis.logs.matches import Kind, Match, Quote
from forkguard.diagnosis.logs.programs import job

SILENCE = Kind()  # Its detail is the seconds.

_DATE = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)[T ](\d\d):(\d\d)")
_SLURMS_OWN = re.compile("srun: |slurmstepd")
_MOST_LINES_BACK = 32


def _time(line: str) -> datetime | None:
    found = _DATE.search(line)
    with contextlib.suppress(ValueError):
        return datetime(*map(int, found.groups())) if found else None  # type: ignore[arg-type]
    return None


def find(file: str, first_line: int, text: str) -> Iterator[Match]:
    """It takes raw text, because the reader removes the dates that lines start with."""
    before, is_found, after = text.partition("CANCELLED AT")
    stopped = _time(after[:32]) if is_found else None
    lines = before.split("\n") if stopped else []
    for line in reversed(lines[-_MOST_LINES_BACK:-1]):
        last = None if _SLURMS_OWN.search(line) else _time(line)
        if last and stopped:
            number, seconds = first_line + len(lines) - 1, int((stopped - last).total_seconds())
            yield Match(SILENCE, Quote(file, number, ""), number, detail=str(max(0, seconds)))
        if last or re.search(job.PROGRESS_PATTERN, line):
            return
