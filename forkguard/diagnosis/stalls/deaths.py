"""Finds a job that hangs after a rank has died, with no rank in a call to announce that."""

from __future__ import annotations

import time
from typing import Iterator, NamedTuple

import psutil

from forkguard._util import processes
from forkguard._util.launchers import LAUNCHER_PROGRAMS
from forkguard._util.process_table import ProcessTable, is_running
from forkguard.diagnosis.stalls import episodes, recorded, snapshot
from forkguard.diagnosis.stalls.control_files import NO_STALL
from forkguard.diagnosis.stalls.monitor import Monitor
from forkguard.diagnosis.stalls.recorded import is_alive_here
from forkguard.records.reader import RecordFile
from forkguard.records.runs import names
from forkguard.records.runs.writing import make_record, write_observations
from forkguard.records.tail import FileFollower

_SECONDS_FOR_DUMPS = 2.5
_STALL_AFTER_DEATH = 0  # The ranks number their own stalls from 1.


class _Death(NamedTuple):
    rank: int
    world_size: int
    noticed_at: float
    launchers: list[psutil.Process]


class DeathWatch:
    def __init__(self, monitor: Monitor, limit: float, kills: bool) -> None:
        self._monitor, self._run, self._limit, self._kills = monitor, monitor.run, limit, kills
        self._followers_seen = 0
        self._followers_of_living: list[FileFollower] = []
        self._next_death_check = self._next_hang_check = 0.0
        self._death: _Death | None = None
        self._had_running_ranks = False
        self.must_end_job = False

    def _files_of_newly_ended(self) -> Iterator[RecordFile]:
        self._monitor.find_new_files()
        followers = self._followers_of_living + self._monitor.followers[self._followers_seen :]
        self._followers_of_living, self._followers_seen = [], len(self._monitor.followers)
        for follower in followers:
            name = names.parse(follower.file.name)
            if not (name and name.pid and processes.is_here(name.host or "")):
                continue
            status = processes.status(name.pid)
            if status and status.state != "Z":
                self._followers_of_living.append(follower)
            else:
                follower.read()
                yield from [follower.file] if recorded.is_here(follower.file) else []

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
        files = self._monitor.read_files()
        living = {file: file.header for file in files if file.header and is_alive_here(file)}
        if any(file.journal and header.rank == death.rank for file, header in living.items()):
            self._death = None  # The rank has been restarted.
            return None
        request, dumps = snapshot.collect_dumps(self._run, files, _SECONDS_FOR_DUMPS)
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
        request = self._confirm_hang(death)
        self._next_hang_check = time.monotonic() + self._limit if request is None else float("inf")
        if request is None:
            return
        # Ranks that are left wait for nobody, so only a launcher that is alone is ended.
        self.must_end_job = self._kills and not self._had_running_ranks
        event = make_record(
            "stall",
            stall=_STALL_AFTER_DEATH,
            event="ended" if self.must_end_job else "began",
            world_size=death.world_size,
            missing=[death.rank],
            ask=request,
            waited_ms=int((time.monotonic() - death.noticed_at) * 1000),
        )
        write_observations(self._run, [event])
        self._monitor.report_new()

    def poll(self, job: int) -> None:
        now = time.monotonic()
        if now >= self._next_death_check:
            self._check_for_deaths(job)
            self._next_death_check = now + max(0.5, 50 * (time.monotonic() - now))
        is_quiet = self._monitor.announcement.phase == NO_STALL
        if self._death and is_quiet and now >= self._next_hang_check:
            self._check_for_hang(self._death)
