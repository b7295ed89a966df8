"""keep-days and keep-size: removes the user's own old runs, as one of theirs begins.

A run that may still be going stays. One with a finding stays longest.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import Iterator, Protocol

from forkguard._util import out_pattern, processes, trusted_paths
from forkguard._util.text import digest
from forkguard.records.runs import layout, listing, liveness, pruning, user_directories
from forkguard.records.runs.listing import StoredRun
from forkguard.records.runs.names import Name
from forkguard.records.runs.pruning import days_since, has_line

TIMES_FOR_FINDINGS = 3
_MOST_SECONDS = 5  # of a job's start. The next pass goes on.
_QUICK_SECONDS, _PAUSE_FACTOR = 0.25, 200  # After a slower pass, none runs for so much longer.

_COMMAND_ENDED, _PROCESS_ENDED = rb'"type": ?"job"', rb'"type":"(?:end|left)"'
_RANK, _TASK, _HAS_BACKGROUND = b'"is_rank":true', b'"role":"task"', b'"has_background": true'
_LEADER = b'"role":"|' + _RANK


class Limits(Protocol):
    @property
    def out_pattern(self) -> str | None: ...
    @property
    def keep_days(self) -> float: ...
    @property
    def keep_size(self) -> int: ...


class _Candidate:
    def __init__(self, stored: StoredRun) -> None:
        self._stored, self.directory = stored, stored.directory
        self._has_command_ended = False
        statuses = list(stored.statuses())
        self._written = {name: status.st_mtime for name, status in statuses}
        self.size = sum(status.st_size for _, status in statuses)
        times = [*self._written.values(), *map(layout.modified, stored.marker_paths)]
        self.age = days_since(max(times, default=0.0))

    def has_finding(self) -> bool:
        return pruning.may_have_finding(self.directory, self._stored.names)

    def _has(self, name: Name, pattern: bytes) -> bool:
        return has_line(self._stored.path(name.text), pattern)

    def _has_ended(self, name: Name) -> bool:
        here = b'"pid_namespace":%d,' % (processes.pid_namespace() or 0)
        is_gone = processes.is_here(name.host or "") and self._has(name, here)
        return is_gone or self._has(name, _PROCESS_ENDED)

    def _has_recorded_end(self) -> bool:
        """After `forkguard env`, no process's end is the run's: the shell may start another."""
        files = [name for name in self._written if name.extension == "jsonl" and name.time]
        files.sort(key=lambda name: name.time)
        if not files or not self._has(files[0], _LEADER):
            return False
        first, last = files[0], files[-1]
        if self._has(last, _HAS_BACKGROUND) and not processes.is_here(last.host or ""):
            return False
        self._has_command_ended = self._has(last, _COMMAND_ENDED) and not self._has(first, _TASK)
        if self._has_command_ended:
            return True
        # A process that has called exec is known by its last file.
        leaders = {(name.host, name.pid): name for name in files if self._has(name, _LEADER)}
        script = None if self._has(first, _RANK) else leaders[first.host, first.pid]
        ended = self._written[script] if script else 0.0  # Its end is that of its ranks too.
        awaited = (n for n in leaders.values() if n is script or self._written[n] > ended)
        return all(map(self._has_ended, awaited))

    def is_over(self) -> bool:
        is_owned = liveness.has_living_owner(self.directory)
        if is_owned or liveness.has_living_writer(self.directory, self._written):
            return False
        return self.age > pruning.ABANDONED_DAYS or self._has_recorded_end()

    def remove(self) -> None:
        stored = self._stored
        user_directories.remove(stored.names)
        records = (stored.path(name.text) for name in stored.names)
        for path in (*records, *stored.marker_paths, stored.summary_path):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        if stored.label:
            layout.remove_tree(stored.path(f"{layout.LIVE}/{stored.label}"))

    def is_last_in_directory(self) -> bool:
        """A shell with `forkguard env` may yet write to a directory that was in use today."""
        is_closed = self._has_command_ended or self.age > pruning.KEPT_DAYS_OF_BATCH_JOB
        return is_closed and not any(listing.in_directory(self.directory))


def _own_runs(pattern: str | None) -> Iterator[StoredRun]:
    if not pattern:
        for run_id in layout.default_run_ids():
            yield from listing.in_directory(os.path.join(layout.default_root(), run_id))
        return
    for directory in out_pattern.directories(pattern, of_every_user=False):
        if trusted_paths.objection(directory):
            continue
        for stored in listing.in_directory(directory):
            # %j must not stand for a directory that the user has named.
            is_ours = directory in (out_pattern.for_job(pattern, j) for j in (None, *stored.jobs))
            owners = {status.st_uid for _, status in stored.statuses()}
            # A name without a run's id may be the job's own, such as shard-1-8.jsonl.
            if is_ours and layout.RUN_ID.fullmatch(stored.label) and owners <= {os.geteuid()}:
                yield stored


def _prune(limits: Limits, spared: str, deadline: float) -> None:
    pattern, days = limits.out_pattern, limits.keep_days or float("inf")
    has_own_directories = not pattern or len({out_pattern.for_job(pattern, j) for j in "01"}) > 1
    candidates = []
    for stored in _own_runs(pattern):
        if stored.label != spared:
            candidates.append(_Candidate(stored))
        if time.monotonic() > deadline - _MOST_SECONDS / 2:
            break
    excess = sum(run.size for run in candidates) - (limits.keep_size or float("inf"))
    candidates.sort(key=lambda run: -run.age)
    for takes_findings in (False, True):
        kept = []
        for run in candidates:
            is_due = excess > 0 or run.age > days * (TIMES_FOR_FINDINGS if takes_findings else 1)
            with contextlib.suppress(OSError):  # Another job may be pruning too.
                if not is_due or time.monotonic() > deadline or not run.is_over():
                    continue
                if not takes_findings and run.has_finding():
                    kept.append(run)
                    continue
                excess -= run.size
                run.remove()
                if has_own_directories and run.is_last_in_directory():
                    pruning.remove_directory(run.directory)
        candidates = kept


def apply(limits: Limits, spared: str) -> None:
    """`spared` is the run that is beginning."""
    name = f"next-retention-{digest(limits.out_pattern or '')}"
    pause = os.path.join(layout.user_directory("XDG_CACHE_HOME", "~/.cache"), name)
    if time.time() < layout.modified(pause):
        return
    started = time.monotonic()
    _prune(limits, spared, started + _MOST_SECONDS)
    seconds = time.monotonic() - started
    with contextlib.suppress(OSError):
        if seconds > _QUICK_SECONDS:
            os.makedirs(os.path.dirname(pause), 0o700, exist_ok=True)
            layout.touch(pause)
            os.utime(pause, (0, time.time() + _PAUSE_FACTOR * seconds))
