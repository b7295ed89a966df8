"""Reads the records of one pytest process and of its children as they are written."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Container, NamedTuple

from forkguard._util import processes
from forkguard.diagnosis import coverage, merge
from forkguard.diagnosis.model import Report
from forkguard.errors import InputError
from forkguard.records import reader, runs
from forkguard.records.ends import End
from forkguard.records.reader import Header, RecordFile
from forkguard.records.sites import ForkEvent
from forkguard.records.tail import DirectoryFollower, FileFollower

if TYPE_CHECKING:
    from forkguard._job.shim import Shim, State

_stat = os.stat  # Bound now: records are read while a test may have os.stat mocked.


class NewRecords(NamedTuple):
    files: list[RecordFile]  # Each holds only what is new.
    repeats: list[ForkEvent]  # Forks from a known line: their stacks are from its first fork.


def _take_own_trips(foreign: RecordFile, parents: Container[tuple[str, int]]) -> list[RecordFile]:
    """An outer `run`, or xdist's controller, may be the one to see that our child is deadlocked."""
    own = RecordFile(foreign.path)
    own.run, own.withdrawals = foreign.run, foreign.withdrawals
    own.trips = [
        trip
        for trip in foreign.trips
        if (trip.fork.host, trip.parent_pid) in parents
        or processes.is_descendant(trip.fork.host, trip.fork.pid)
    ]
    foreign.trips, foreign.withdrawals = [], {}
    return [own] if own.trips or own.withdrawals else []


class _TrackedFile:
    def __init__(self, source: FileFollower) -> None:
        self.file, self.source = source.file, source
        self._counts: dict[int, int] = {}  # of each site's forks, as last collected

    def collect(self, new_records: NewRecords) -> None:
        new = RecordFile(self.file.path)
        new.header, new.run = self.file.header, self.file.run
        new.fork_failures, self.file.fork_failures = self.file.fork_failures, []
        new.restarts, self.file.restarts = self.file.restarts, []
        new.trips, self.file.trips = self.file.trips, []
        new.withdrawals, self.file.withdrawals = self.file.withdrawals, {}
        new.ends, self.file.ends = self.file.ends, new.ends
        for site, event in self.file.events.items():
            known = self._counts.get(site, 0)
            if event.count > known:
                self._counts[site] = event.count
                new.events[site] = event._replace(count=event.count - known)
                new_records.repeats.extend([new.events[site]] if known else [])
        if any(
            (new.events, new.fork_failures, new.restarts, new.trips, new.withdrawals, new.ends.own)
        ):
            new_records.files.append(new)


class SessionRecords:
    def __init__(self, shim: Shim, run: runs.Run, tag: str) -> None:
        self.run = run
        self._shim, self._tag = shim, tag
        self._host, self._pid = os.uname().nodename, os.getpid()
        self._ancestors = {(self._host, pid) for pid, _ in processes.lineage(os.getppid())}
        self._state = self._current_state = shim.state()
        self._state_number = shim.flush()
        self._directories = {run.directory: DirectoryFollower(run)}
        self._files: list[_TrackedFile] = []
        self._quiet_at: int | None = None  # the shim's number, while no other process writes

    def _is_this_process(self, header: Header) -> bool:
        return header.run == self.run.id and header.identity[:2] == (self._host, self._pid)

    def _has_ended(self, header: Header | None) -> bool:
        if not header or header.identity[0] != self._host or self._is_this_process(header):
            return False
        try:
            _stat(f"/proc/{header.identity[1]}")
        except OSError:
            return True
        return False

    def _flush(self) -> State:
        number = self._shim.flush()
        if number != self._state_number:
            self._state_number, self._current_state = number, self._shim.state()
        return self._current_state

    def _find_new_files(self) -> None:
        # The code under test may call install(out=...) itself.
        out = self._flush().out or self.run.directory
        if out not in self._directories:
            self._directories[out] = DirectoryFollower(self.run._replace(directory=out))
        for directory in self._directories.values():
            with contextlib.suppress(OSError):
                self._files += map(_TrackedFile, directory.new_files())

    def read_new(self) -> NewRecords | None:
        """Return what has happened since the last call, if anything."""
        number = self._shim.flush()
        if number == self._quiet_at and self._directories[self.run.directory].is_unchanged():
            return None
        self._find_new_files()
        new_records, still_tracked = NewRecords([], []), []
        for tracked in self._files:
            # Check before reading, so that records written just before the exit are not missed.
            has_ended = self._has_ended(tracked.file.header)
            if has_grown := tracked.source.has_grown():
                tracked.source.read()
            header = tracked.file.header
            if not header or not (header.tag == self._tag or self._is_this_process(header)):
                new_records.files.extend(_take_own_trips(tracked.file, [(self._host, self._pid)]))
                # Only an ancestor's watchdog can have more to say about our children.
                if header and header.identity[:2] not in self._ancestors:
                    continue
            elif has_grown:
                tracked.collect(new_records)
            if not has_ended:
                still_tracked.append(tracked)
        self._files = still_tracked
        headers = (tracked.file.header for tracked in still_tracked)
        is_alone = all(header and self._is_this_process(header) for header in headers)
        self._quiet_at = number if is_alone and len(self._directories) == 1 else None
        return new_records

    def restore_settings(self) -> None:
        """Undo a test's uninstall() or new `out`. A new mode stays: it may be the job's own fix."""
        state = self._flush()
        if not state.enabled:
            self._shim.configure(self._state)
        elif state.out != self._state.out:
            self._shim.configure(state._replace(out=self._state.out))

    def note_failed_test(self, files: list[RecordFile]) -> None:
        """A failed test is to its children what a failed parent is."""
        if any(file.trips for file in files):
            files[0].ends.children.append(End(0, self._pid, status=1, host=self._host))

    def report_on(self, files: list[RecordFile]) -> Report:
        return merge.merge(self.run.directory, files, every_run=True, may_have_failed=False)

    def _belongs_to_session(self, file: RecordFile) -> bool:
        if not file.header:
            return file.has_lost_danger or bool(file.unlisted_forks)
        is_descendant = f"{file.header.tag}/".startswith(f"{self._tag}/")
        return is_descendant or self._is_this_process(file.header)

    def session_report(self) -> Report:
        """Report on this session and its xdist workers, without the run's other processes."""
        self._find_new_files()
        of_run: list[RecordFile] = []
        for directory in self._directories:
            with contextlib.suppress(InputError):  # The report then says that it has no records.
                of_run += reader.read_run(self.run._replace(directory=directory))
        files = list(filter(self._belongs_to_session, of_run))
        parents = {header.identity[:2] for header in coverage.headers_of(files)}
        for file in of_run:
            files += [] if self._belongs_to_session(file) else _take_own_trips(file, parents)
        report = self.report_on(files)
        if not any(
            h.rank is not None and self._is_this_process(h) for h in coverage.headers_of(files)
        ):
            return report
        # The other ranks have their own sessions, so do not report them as missing.
        seen = report.coverage._replace(ranks_unseen=())
        return report._replace(coverage=seen, notes=tuple(coverage.coverage_notes(files, seen)))
