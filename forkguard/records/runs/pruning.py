"""Removes old runs from the state directory.

A run that may be active stays. A run with a finding is removed only by age, never to make room.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import Iterable

from forkguard._util import processes
from forkguard.records.runs import layout, liveness, names, user_directories
from forkguard.records.runs.names import Name

KEPT_RUNS = 20
KEPT_DAYS = 30
ABANDONED_DAYS = 90  # A healthy job may write nothing for weeks.
KEPT_DAYS_OF_BATCH_JOB = 1  # The job's script may still ask for the report.

# With more runs than this, only a sample is examined, to keep start-up fast. That is safe: a run
# with KEPT_RUNS newer ones in the sample has at least as many in all.
_MAX_EXAMINED = 256

# This errs towards keeping: it also matches an accepted fork, a stall that cleared, and any log of
# calls, in which only a comparison of the ranks shows a finding.
_FINDING = rb'"problem": ?"|"type": ?"(?:restart|stall)"|"stall": ?\d|"first_calls"'
_MARKERS = (layout.STARTED, layout.ENDED, layout.OPEN_ENDED, layout.HAS_FINDING)


def days_since(moment: float) -> float:
    return (time.time() - moment) / 86400


def has_line(path: str, pattern: bytes) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return any(re.search(pattern, line) for line in iter(lambda: file.readline(1 << 20), b""))


def may_have_finding(directory: str, records: Iterable[Name]) -> bool:
    return any(
        name.extension in ("lost", "moved")
        or (name.extension == "jsonl" and has_line(os.path.join(directory, name.text), _FINDING))
        for name in records
    )


def remove_directory(directory: str) -> None:
    """Call once its records are gone. If the user saved a file there, rmdir fails and it stays."""
    for subdirectory in (layout.LIVE, layout.OWNERS, layout.TURNS):
        layout.remove_tree(os.path.join(directory, subdirectory))
    for text in os.listdir(directory):
        if text in _MARKERS or text.startswith((layout.INSTEAD_OF, layout.JOB, layout.SUMMARY)):
            os.unlink(os.path.join(directory, text))
    os.rmdir(directory)


class _OldRun:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self.ended = self._modified(layout.ENDED)

    def _path(self, name: str) -> str:
        return os.path.join(self._directory, name)

    def _modified(self, name: str) -> float:
        return layout.modified(self._path(name))

    def _records(self) -> list[Name]:
        return [name for name in map(names.parse, os.listdir(self._directory)) if name]

    def _last_write(self, records: list[Name]) -> float:
        return max((self._modified(name.text) for name in records), default=0.0)

    def is_marked_with_finding(self) -> bool:
        return bool(self._modified(layout.HAS_FINDING))

    def _remove(self, records: list[Name]) -> None:
        user_directories.remove(records)
        for name in records:
            os.unlink(self._path(name.text))
        remove_directory(self._directory)

    def detect_end(self) -> None:
        """Check whether the run is over. It has an end marker only if `forkguard run` wrote one."""
        is_owned = liveness.has_living_owner(self._directory)
        have_owners_exited = is_owned is False and not self._modified(layout.OPEN_ENDED)
        is_old = days_since(layout.modified(self._directory)) > ABANDONED_DAYS
        if is_owned or not (have_owners_exited or is_old):
            return
        records = self._records()
        if liveness.has_living_writer(self._directory, records):
            return
        if is_old and days_since(self._last_write(records)) > ABANDONED_DAYS:
            self._remove(records)
        elif have_owners_exited and all(processes.is_here(n.host) for n in records if n.host):
            layout.create_empty(self._path(layout.ENDED))
            self.ended = self._modified(layout.ENDED)
        elif have_owners_exited:
            layout.create_empty(self._path(layout.OPEN_ENDED))

    def prune(self, *, is_surplus: bool) -> None:
        age = days_since(self.ended)
        if not (is_surplus or age > KEPT_DAYS) or liveness.has_living_owner(self._directory):
            return
        if age < KEPT_DAYS_OF_BATCH_JOB and self._belongs_to_batch_job():
            return
        records = self._records()
        if self._last_write(records) > self.ended:  # The command only submitted a job.
            os.rename(self._path(layout.ENDED), self._path(layout.OPEN_ENDED))
        elif liveness.has_living_writer(self._directory, records):
            return
        elif age <= KEPT_DAYS and may_have_finding(self._directory, records):
            layout.create_empty(self._path(layout.HAS_FINDING))
        else:
            self._remove(records)

    def _belongs_to_batch_job(self) -> bool:
        return any(name.startswith(layout.JOB) for name in os.listdir(self._directory))


def _sample(items: list[str]) -> list[str]:
    """Avoids the random module, because using it would change the job's random state."""
    if len(items) <= _MAX_EXAMINED:
        return items
    start = int.from_bytes(os.urandom(4), "big") % len(items)
    return (items[start:] + items[:start])[:_MAX_EXAMINED]


def prune(new_run_id: str, *, has_limits: bool) -> None:
    """If the user has set limits, retention.py removes the runs instead."""
    root = layout.default_root()
    others = [run_id for run_id in layout.default_run_ids() if run_id != new_run_id]
    old = [_OldRun(os.path.join(root, run_id)) for run_id in _sample(others) if not has_limits]
    for run in (run for run in old if not run.ended):
        with contextlib.suppress(OSError):  # Another job may be pruning too.
            run.detect_end()
    newer = 1
    for run in sorted((run for run in old if run.ended), key=lambda run: -run.ended):
        is_counted = not run.is_marked_with_finding()
        with contextlib.suppress(OSError):
            run.prune(is_surplus=is_counted and newer >= KEPT_RUNS)
        newer += is_counted

    turns = os.path.join(root, layout.TURNS)
    for name in _sample(os.listdir(turns)) if os.path.isdir(turns) else ():
        if days_since(layout.modified(os.path.join(turns, name))) > KEPT_DAYS:
            layout.remove_tree(os.path.join(turns, name))
