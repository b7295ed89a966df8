"""Reports stalls as they happen, for `forkguard run --stall-after` outside the launcher."""

from __future__ import annotations

import time
from typing import Callable, Iterator, NamedTuple

import psutil

from forkguard._util import processes
from forkguard._util.launchers import LAUNCHER_PROGRAMS
from forkguard._util.process_table import ProcessTable, is_running
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import control_files, episodes, recorded, snapshot
from forkguard.diagnosis.stalls.control_files import KILLING, NO_STALL, STALLED, Announcement
from forkguard.diagnosis.stalls.recorded import is_alive_here
from forkguard.records import runs
from forkguard.records.reader import RecordFile
from forkguard.records.runs import names
from forkguard.records.runs.writing import make_record, write_observations
from forkguard.records.tail import DirectoryFollower, FileFollower

# Seconds after an announcement: when most ranks have dumped, and when we stop waiting for the rest.
_USUAL_DUMP_DELAY, _MAX_DUMP_DELAY = 1.0, 2.5
_CAUSES_WITHOUT_A_DUMP = {"unanswered", "unmeasured", "unwatched", "vanished"}
_STALL_AFTER_DEATH = 0  # The ranks number their own stalls from 1.


class _Death(NamedTuple):
    rank: int
    world_size: int
    noticed_at: float
    launchers: list[psutil.Process]


class Monitor:
    def __init__(
        self, run: runs.Run, limit: float, kills: bool, report: Callable[[Finding], None]
    ) -> None:
        self._run, self._limit, self._kills, self._report = run, limit, kills, report
        self._stale = control_files.read_announcement(run)  # left by an earlier job of this run
        self._announcement = Announcement()
        self._announced_at = self._next_read = self._next_death_check = self._next_hang_check = 0.0
        self._has_dumped_from_outside = False
        self._reported: dict[tuple[str, int], Finding] = {}
        self._directory = DirectoryFollower(run)
        self._followers: list[FileFollower] = []
        self._followers_of_living: list[FileFollower] = []
        self._stalls = recorded.StallCache()
        self._death: _Death | None = None
        self._had_running_ranks = False
        self.reported_titles: set[str] = set()
        self.must_end_job = False

    def _find_new_files(self) -> None:
        new = self._directory.new_files()
        self._followers += new
        self._followers_of_living += new

    def _read_files(self) -> list[RecordFile]:
        self._find_new_files()
        for follower in self._followers:
            follower.read()
        return [each.file for each in self._followers if each.file.run == self._run.id]

    def _read_findings(self) -> list[Finding]:
        return self._stalls.findings(self._read_files(), newest=self._announcement.stall)

    def _report_new(self, findings: list[Finding]) -> None:
        for finding in findings:
            if (finding.title, finding.total) not in self._reported:
                self._reported[finding.title, finding.total] = finding
                self.reported_titles.add(finding.title)
                self._report(finding)

    def _dump_silent_ranks(self) -> None:
        """A rank that is stopped, or is still a shell, has no watchdog that could dump it."""
        files, stall = self._read_files(), self._announcement.stall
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
            write_observations(self._run, records)

    def _read_stall(self, now: float) -> None:
        findings, phase = self._read_findings(), self._announcement.phase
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
        self._next_read = now + max(1.0, 10 * (time.monotonic() - now))

    def read_announcement(self) -> Announcement | None:
        """Return None unless this job has announced a stall."""
        announcement = control_files.read_announcement(self._run)
        if announcement == self._stale or not announcement.stall:
            return None
        self.must_end_job |= self._kills and announcement.phase == KILLING
        return announcement

    def _follow_announcement(self, now: float) -> None:
        current, previous = self.read_announcement(), self._announcement
        if not current:
            return
        self._announcement = current
        if current.stall != previous.stall:
            self._announced_at, self._next_read = now, now + _USUAL_DUMP_DELAY
            self._has_dumped_from_outside = False
            # Report a new stall even if it looks like the last one, but not the cleared ones again.
            self._reported = {
                key: finding
                for key, finding in self._reported.items()
                if finding.stall and finding.stall.outcome == "cleared"
            }
        is_due = now >= self._next_read if current.phase == STALLED else current != previous
        if is_due:
            self._read_stall(now)

    def _files_of_newly_ended(self) -> Iterator[RecordFile]:
        self._find_new_files()
        followers, self._followers_of_living = self._followers_of_living, []
        for follower in followers:
            name = names.parse(follower.file.name)
            if not (name and name.pid and processes.is_here(name.host or "")):
                continue
            status = processes.status(name.pid)
            if status and status.state != "Z":
                self._followers_of_living.append(follower)
            else:
                follower.read()
                yield follower.file

    def _check_for_deaths(self, job: int) -> None:
        deaths = []
        for file in self._files_of_newly_ended():
            journal = file.journal if file.run == self._run.id else None
            if journal and journal.watchers and not file.restarts:
                author, exits = journal.watchers[-1], list(journal.exits.values())
                if author.rank is not None and (not exits or exits[0].status):
                    # The likeliest first cause: a dangerous fork, or else a failing exit status.
                    is_safe = not any(event.problem for event in file.events.values())
                    deaths.append((is_safe, not exits, author.rank, author.world_size or 0))
        if deaths and not self._death:
            table = ProcessTable()
            pids = job, *table.descendants([job])
            launchers = [
                table.processes[p] for p in pids if table.names.get(p) in LAUNCHER_PROGRAMS
            ]
            _, _, rank, size = min(deaths)
            self._death = _Death(rank, size or rank + 1, time.monotonic(), launchers)
            self._next_hang_check = time.monotonic() + self._limit

    def _confirm_hang(self, death: _Death) -> int | None:
        """If no part of the job is still working, return the id of the request that shows it."""
        files = self._read_files()
        living = {file: file.header for file in files if file.header and is_alive_here(file)}
        if any(file.journal and header.rank == death.rank for file, header in living.items()):
            self._death = None  # The rank has been restarted.
            return None
        request, dumps = snapshot.collect_dumps(self._run, files, _MAX_DUMP_DELAY)
        ranks = episodes.by_rank(dumps, newest=True).values()
        if ranks:
            self._had_running_ranks = True
            are_idle = all(
                dump.author.takes_part and dump.activity == "idle" and dump.quiet >= self._limit
                for dump in ranks
            )
            return request if are_idle else None
        seen = {author.rank for author in recorded.journal_of(files).watchers} - {None}
        launchers = {launcher.pid for launcher in death.launchers if is_running(launcher)}
        launched = set(ProcessTable().descendants(launchers)) - launchers
        # A rank can be a script that continues after one of its programs has failed. When the last
        # one ends, the launcher gets until the next check to exit.
        has_ranks = any(h.rank is not None and h.identity[1] in launched for h in living.values())
        is_launcher_alone = launchers and not (has_ranks or self._had_running_ranks)
        self._had_running_ranks = has_ranks
        return request if is_launcher_alone and len(seen) >= death.world_size else None

    def _check_for_hang(self, death: _Death) -> None:
        """After a rank dies, a job can hang with no rank in a call, so that none announces it."""
        request = self._confirm_hang(death)
        self._next_hang_check = time.monotonic() + self._limit if request is None else float("inf")
        if request is None:
            return
        event = make_record(
            "stall",
            stall=_STALL_AFTER_DEATH,
            event="ended" if self._kills else "began",
            world_size=death.world_size,
            missing=[death.rank],
            ask=request,
            waited_ms=int((time.monotonic() - death.noticed_at) * 1000),
        )
        write_observations(self._run, [event])
        self._report_new(self._read_findings())
        self.must_end_job |= self._kills

    def poll(self, job: int) -> None:
        now = time.monotonic()
        self._follow_announcement(now)
        if now >= self._next_death_check:
            self._check_for_deaths(job)
            self._next_death_check = now + max(0.5, 50 * (time.monotonic() - now))
        if self._death and self._announcement.phase == NO_STALL and now >= self._next_hang_check:
            self._check_for_hang(self._death)
