"""Finds the last attempt in the logs of a job that was restarted, requeued or run in steps."""

from __future__ import annotations

import dataclasses
import re

from forkguard.diagnosis.logs.matches import Match, Matches, last_lines
from forkguard.diagnosis.logs.programs import job, launchers, tracebacks


def _restarts(matches: Matches) -> dict[str, int]:
    """Return the line that closes the attempt before the last."""
    steps = last_lines(match for match in matches.of(job.PROGRESS) if match.times > 1)
    finishes, tables = (
        last_lines(matches.of(job.FINISH)),
        last_lines(matches.of(launchers.ROOT_CAUSE)),
    )
    closings = matches.where(lambda kind: kind.ends_launch)
    outcomes = last_lines([*closings, *matches.of(job.FINISH, tracebacks.EXCEPTION)])

    def is_restart(closing: Match) -> bool:
        file, line = closing.quote.file, closing.last_line
        step = steps.get(file, 0)
        if closing.kind is launchers.TORCHRUN_FAILED and tables.get(file, 0) < line:
            return max(step, finishes.get(file, 0)) > line  # It prints its table as it gives up.
        # Steps with no outcome after them may be standard output, pasted after standard error.
        has_outcome = outcomes.get(file, 0) > step or closing.kind is launchers.REQUEUED
        return step > line + 1 and has_outcome

    # Equal lines are merged, so the first occurrence stands for all but the last.
    firsts = [match._replace(last_line=match.quote.line) for match in closings]
    return last_lines(filter(is_restart, closings + firsts))


def _attempt_in_path(file: str) -> int | None:
    found = re.search(r"(?:^|/)attempt_(\d{1,6})/", file)  # as in torchrun's --log-dir
    return int(found[1]) if found else None


def last_attempt(matches: Matches) -> Matches:
    restarts = _restarts(matches)
    attempts = {file: _attempt_in_path(file) for file in matches.last_lines}
    latest = max((number for number in attempts.values() if number is not None), default=None)
    superseded = {file for file, number in attempts.items() if number not in (None, latest)}
    if not (restarts or superseded):
        return matches
    kept = Matches()
    kept.last_lines, kept.has_dropped = matches.last_lines, matches.has_dropped
    for match in matches.where(lambda _: True):
        since = restarts.get(match.quote.file, 0)
        if match.last_line > since and match.quote.file not in superseded:
            line = match.quote.line if match.quote.line > since else match.last_line
            kept.add([match._replace(quote=dataclasses.replace(match.quote, line=line))], 0)
    return kept
