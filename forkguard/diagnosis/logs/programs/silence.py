"""How long a job had been silent when Slurm stopped it, by the dates on its last lines."""

from __future__ import annotations

import calendar
import re
from typing import Iterator

from forkguard.diagnosis.logs.matches import Kind, Match, Matches
from forkguard.diagnosis.logs.programs import job
from forkguard.diagnosis.logs.reader.quotes import Quote

LONGEST_STEP = 1800  # seconds. A longer silence suggests a hang.

# The detail of each is in seconds. A last line with no detail shows progress, but has no date.
_STOP, _LAST_LINE = Kind(), Kind()
_DATE = re.compile(r"(2\d{3})[-/](0[1-9]|1[0-2])[-/](\d\d)[T ](\d\d):(\d\d)")
_SLURMS_OWN = re.compile("srun: |slurmstepd")
_MOST_LINES_BACK = 32


def _seconds(line: str) -> str:
    found = _DATE.search(line)
    return str(calendar.timegm((*map(int, found.groups()), 0))) if found else ""


def find(file: str, first_line: int, text: str) -> Iterator[Match]:
    """It takes raw text, because the reader removes the dates that lines start with."""
    before, is_stopped, after = text.partition("CANCELLED AT")
    number = first_line + before.count("\n")
    if stopped := _seconds(after[:32]):
        yield Match(_STOP, Quote(file, number), number, detail=stopped)
    lines = before.rsplit("\n", _MOST_LINES_BACK)[-_MOST_LINES_BACK : -1 if is_stopped else None]
    for line in (line[-1000:] for line in reversed(lines) if not _SLURMS_OWN.search(line)):
        if _seconds(line) or re.search(job.PROGRESS_PATTERN, line):
            yield Match(_LAST_LINE, Quote(file, number), number, detail=_seconds(line))
            return


def before_stop(matches: Matches) -> int | None:
    """Return the seconds, or None if the dates do not tell."""
    stop = max(matches.of(_STOP), key=lambda match: int(match.detail), default=None)
    if not stop:
        return None
    candidates = sorted(matches.of(_LAST_LINE), key=lambda match: match.last_line)
    lasts = {
        match.quote.file: match.detail
        for match in candidates
        if match.quote.file != stop.quote.file or match.last_line <= stop.last_line
    }
    dates = [int(date) for date in lasts.values() if date]
    seconds = max(0, int(stop.detail) - max(dates)) if dates else None
    return seconds if all(lasts.values()) or (seconds or 0) <= LONGEST_STEP else None
