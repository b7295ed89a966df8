"""Reads a running job's records, and reports each stall as it happens."""

from __future__ import annotations

import time
from typing import Callable

from forkguard._util.process_table import ProcessTable
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import control_files, recorded, snapshot
from forkguard.diagnosis.stalls.control_files import NO_STALL, STALLED, Announcement
from forkguard.diagnosis.stalls.recorded import is_alive_here
from forkguard.records import kept_lines, runs
from forkguard.records.reader import RecordFile
from forkguard.records.runs.writing import write_observations
from forkguard.records.tail import DirectoryFollower, FileFollower

# Seconds after an announcement: when most ranks have dumped, and when we stop waiting for the rest.
_USUAL_DUMP_DELAY, _MAX_DUMP_DELAY = 1.5, 2.5
_CAUSES_WITHOUT_A_DUMP = {"unanswered", "unmeasured", "unwatched", "vanished"}


def _while_job_runs(finding: Finding) -> Finding:
    """A slow rank usually arrives in the end."""
    stall = finding.stall
    is_slow = stall and stall.outcome == "open" and {m.state for m in stall.missing} == {"slow"}
    return finding._replace(severity="warning") if is_slow else finding


class Monitor:
    def __init__(self, run: runs.Run, report: Callable[[Finding], None]) -> None:
        self.run, self._report = run, report
        self.announcement = Announcement()
        self._announced_at = self._next_read = self._next_idle_read = 0.0
        self._has_dumped_from_outside = self._has_reported_stall = self._has_reported_idle = False
        self._idle_stamp = b""
        self._reported: dict[tuple[str, int], Finding] = {}
        self._directory = DirectoryFollower(run)
        self.followers: list[FileFollower] = []
        self._stalls = recorded.StallCache()
        self.reported_titles: set[str] = set()

    def find_new_files(self) -> None:
        self.followers += self._directory.new_files()

    def read_files(self) -> list[RecordFile]:
        self.find_new_files()
        for follower in self.followers:
            follower.read()
        return [each.file for each in self.followers if each.file.run == self.run.id]

    def _read_findings(self) -> list[Finding]:
        return self._stalls.findings(self.read_files(), newest=self.announcement.stall)

    def _report_new(self, findings: list[Finding]) -> None:
        kept_lines.save(self.run)
        for finding in findings:
            is_idle = bool(finding.stall and finding.stall.is_idle)
            if (finding.title, finding.total) in self._reported or (
                is_idle and self._has_reported_idle
            ):
                continue
            self._has_reported_idle |= is_idle
            self._reported[finding.title, finding.total] = finding
            self.reported_titles.add(finding.title)
            self._report(_while_job_runs(finding))

    def report_new(self) -> None:
        self._report_new(self._read_findings())

    def report_idleness(self) -> None:
        """Leave out a stall that has just begun: its dumps may not be in yet."""
        self._report_new([f for f in self._read_findings() if f.stall and f.stall.is_idle])

    def has_every_dump(self, stall: int | None) -> bool:
        """`stall` is its number, or None for the dumps that SIGTERM causes."""
        journal = recorded.journal_of(self.read_files())
        dumps = (d for d in journal.dumps if (d.stall == stall if stall else d.reason == "stop"))
        authors = [dump.author for dump in dumps]
        ended = (end.author for end in journal.exits.values() if end.author.takes_part)
        answered = {author.rank for author in (*authors, *ended)}
        size = max((author.world_size or 0 for author in authors), default=0)
        return bool(authors) and answered >= set(range(size))

    def _dump_silent_ranks(self) -> None:
        """A rank that is stopped, or is still a shell, has no watchdog that could dump it."""
        files, stall = self.read_files(), self.announcement.stall
        dumped = {d.author.rank for d in recorded.journal_of(files).dumps if d.stall == stall}
        table = ProcessTable()
        records: list[dict[str, object]] = []
        for file in sorted(files, key=lambda file: not file.journal):
            header = file.header
            if header and header.rank not in {None, *dumped} and is_alive_here(file):
                dumped.add(header.rank)
                children = table.descendants([header.identity[1]])
                records += snapshot.dump_from_outside(header, children, stall=stall)
        if records:
            write_observations(self.run, records)

    def _read_stall(self, now: float) -> None:
        phase = self.announcement.phase
        is_early = phase == STALLED and now < self._announced_at + _USUAL_DUMP_DELAY
        if is_early and not self.has_every_dump(self.announcement.stall):
            return
        findings = self._read_findings()
        causes = {m.cause for found in findings if found.stall for m in found.stall.missing}
        lacks_dumps = bool(causes & _CAUSES_WITHOUT_A_DUMP)
        if lacks_dumps and phase != NO_STALL and not self._has_dumped_from_outside:
            # Dump them now: --kill-on-stall may soon make the launcher wake or kill them.
            self._has_dumped_from_outside = True
            self._dump_silent_ranks()
            if phase == STALLED:
                self._next_read = self._announced_at + _MAX_DUMP_DELAY
                return
            findings = self._read_findings()
        self._report_new(findings)
        self._has_reported_stall = True
        self._next_read = now + max(1.0, 10 * (time.monotonic() - now))

    def follow(self, current: Announcement) -> bool:
        """Call often. Return whether the announced stall has been reported."""
        now, previous = time.monotonic(), self.announcement
        self.announcement = current
        if current.stall != previous.stall:
            self._announced_at = self._next_read = now
            self._has_dumped_from_outside = self._has_reported_stall = False
            # Report a new stall even if it looks like the last one, but not those that are over.
            self._reported = {
                key: finding
                for key, finding in self._reported.items()
                if finding.stall and finding.stall.outcome in ("cleared", "ended")
            }
        if now >= self._next_read if current.phase == STALLED else current != previous:
            self._read_stall(now)
        return self._has_reported_stall

    def follow_idleness(self) -> None:
        now = time.monotonic()
        if now < self._next_idle_read or self._has_reported_idle:
            return
        stamp, self._next_idle_read = control_files.read_idle_stamp(self.run), now + 0.5
        if stamp != self._idle_stamp and self.announcement.phase != STALLED:
            self._idle_stamp = stamp
            self.report_idleness()
            self._next_idle_read += 10 * (time.monotonic() - now)
