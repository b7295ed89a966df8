"""What `forkguard run --stall-after` does while it waits outside the launcher."""

from __future__ import annotations

import time
from typing import Callable, Iterator, NamedTuple

from forkguard._util import processes
from forkguard.diagnosis.coverage import LAUNCHERS
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import episodes, live, recorded, snapshot
from forkguard.records import runs
from forkguard.records.reader import RecordFile
from forkguard.records.runs import names
from forkguard.records.tail import DirectoryFollower, FileFollower

# After the bell: when most ranks have answered, and when the rest are given up.
_USUAL_ANSWER, _LATEST_ANSWER = 1.0, 2.5
_AFTER_A_DEATH = 0  # a stall's number that no bell has


class _Death(NamedTuple):
    rank: int
    world_size: int
    noticed: float  # since 1970, as in this host's records
    launchers: dict[int, processes.Status]


class Lookout:
    def __init__(
        self, run: runs.Run, limit: float, kills: bool, tell: Callable[[Finding], None]
    ) -> None:
        self._run, self._limit, self._kills, self._tell = run, limit, kills, tell
        self._bell = self._first_bell = live.read_bell(run)
        self._rung_at = self._next_reading = self._next_roll_call = 0.0
        self._has_looked_from_outside = False
        self._told: set[tuple[str, int]] = set()
        self._directory = DirectoryFollower(run)
        self._followers: list[FileFollower] = []
        self._of_living: list[FileFollower] = []  # whose writer has not been seen to have ended
        self._stalls = recorded.Growing()
        self._death: _Death | None = None
        self._next_inquest = 0.0
        self.told_titles: set[str] = set()
        self.must_end_job = False

    def _find_new_files(self) -> None:
        new = self._directory.new_files()
        self._followers += new
        self._of_living += new

    def _files(self) -> list[RecordFile]:
        self._find_new_files()
        for follower in self._followers:
            follower.read()
        return [each.file for each in self._followers if each.file.run == self._run.id]

    def _findings(self, files: list[RecordFile]) -> list[Finding]:
        return self._stalls.findings(files, newest=self._bell.stall)

    def _tell_news(self, findings: list[Finding]) -> None:
        for finding in findings:
            if (finding.title, finding.total) not in self._told:
                self._told.add((finding.title, finding.total))
                self.told_titles.add(finding.title)
                self._tell(finding)

    def _portray_the_silent(self, files: list[RecordFile]) -> None:
        """A rank that is frozen, or is still a shell, has no watchdog to answer."""
        dumps = recorded.journal_of(files).dumps
        heard = {dump.author.rank for dump in dumps if dump.stall == self._bell.stall}
        table = processes.everyone()
        made: list[dict[str, object]] = []
        for file in sorted(files, key=lambda file: not file.journal):
            header = file.header
            if header and header.rank not in {None, *heard} and recorded.is_alive_here(file):
                heard.add(header.rank)
                children = live.children_of(header, table)
                made += live.look_from_outside(header, children, stall=self._bell.stall)
        if made:
            live.keep(self._run, made)

    def _read_stall(self, now: float) -> None:
        files = self._files()
        findings = self._findings(files)
        states = {m.cause for found in findings if found.stall for m in found.stall.missing}
        is_unsure = bool(states & {"unanswered", "unmeasured", "unwatched", "vanished"})
        if is_unsure and self._bell.phase != live.QUIET and not self._has_looked_from_outside:
            if self._bell.phase == live.RINGING and now - self._rung_at < _LATEST_ANSWER:
                return
            self._has_looked_from_outside = True
            self._portray_the_silent(files)
            findings = self._findings(self._files())
        self._tell_news(findings)
        self._next_reading = now + max(1.0, 10 * (time.monotonic() - now))

    def _follow_bell(self, now: float) -> None:
        bell, before = live.read_bell(self._run), self._bell
        if bell == self._first_bell or not bell.stall:
            return
        self._bell = bell
        if bell.stall != before.stall:
            self._rung_at, self._next_reading = now, now + _USUAL_ANSWER
            self._has_looked_from_outside = False
            self._told = {news for news in self._told if "cleared" in news[0]}
        self.must_end_job |= bell.phase == live.ENDING
        has_stopped = bell != before and bell.phase != live.RINGING
        if has_stopped or (bell.phase == live.RINGING and now >= self._next_reading):
            self._read_stall(now)

    def _newly_ended(self) -> Iterator[RecordFile]:
        self._find_new_files()
        followers, self._of_living = self._of_living, []
        for follower in followers:
            name = names.parse(follower.file.name)
            if not (name and name.pid and processes.is_here(name.host or "")):
                continue
            status = processes.status(name.pid)
            if status and status.state != "Z":
                self._of_living.append(follower)
            else:
                follower.read()
                yield follower.file

    def _call_the_roll(self, job: int) -> None:
        deaths = []
        for file in self._newly_ended():
            journal = file.journal if file.run == self._run.id else None
            if journal and journal.watchers and not file.restarts:
                author, endings = journal.watchers[-1], list(journal.exits.values())
                if author.rank is not None and (not endings or endings[0].status):
                    is_explained = any(e.verdict != "safe" for e in file.events.values())
                    deaths.append((not is_explained, not endings, author.rank, author.world_size))
        if deaths and not self._death:
            table = processes.everyone()
            launchers = {
                pid: table[pid]
                for pid in (job, *processes.descendants([job], table))
                if pid in table and processes.name(pid) in LAUNCHERS
            }
            _, _, rank, size = min(deaths, key=lambda death: death[:3])
            self._death = _Death(rank, size or rank + 1, time.time(), launchers)
            self._next_inquest = time.monotonic() + self._limit

    def _hangs_on(self, death: _Death) -> int | None:
        """If nothing is left working, return the number of the request that shows so."""
        files = self._files()
        watchers = [a for a in recorded.journal_of(files).watchers if a.rank is not None]
        living = (file.header for file in files if file.journal and recorded.is_alive_here(file))
        if any(header and header.rank == death.rank for header in living):
            self._death = None  # It has been started again.
            return None
        token, dumps = snapshot.answers(self._run, files, _LATEST_ANSWER)
        ranks = episodes.by_rank(dumps, newest=True).values()
        if ranks:
            are_idle = all(
                dump.author.takes_part and dump.activity == "idle" and dump.quiet >= self._limit
                for dump in ranks
            )
            return token if are_idle else None
        were_all_seen = len({author.rank for author in watchers}) >= death.world_size
        launchers = [
            pid for pid, was in death.launchers.items() if processes.is_alive(pid, was.start_ticks)
        ]
        # A rank may be a script, which goes on after one of its programs has failed.
        launched = set(processes.descendants(launchers, processes.everyone())) - set(launchers)
        headers = (file.header for file in files if recorded.is_alive_here(file))
        goes_on = any(h and h.rank == death.rank and h.identity[1] in launched for h in headers)
        return token if were_all_seen and launchers and not goes_on else None

    def _hold_inquest(self, death: _Death) -> None:
        """A job may hang on after a rank's death with nobody in a call, so nobody rings."""
        token = self._hangs_on(death)
        self._next_inquest = time.monotonic() + self._limit
        if token is None:
            return
        self._next_inquest = float("inf")
        event = live.own_record(
            "stall",
            stall=_AFTER_A_DEATH,
            event="ended" if self._kills else "began",
            world_size=death.world_size,
            missing=[death.rank],
            ask=token,
            waited_ms=int((time.time() - death.noticed) * 1000),
        )
        live.keep(self._run, [event])
        self._tell_news(self._findings(self._files()))
        self.must_end_job |= self._kills

    def look(self, job: int) -> None:
        now = time.monotonic()
        self._follow_bell(now)
        if now >= self._next_roll_call:
            self._call_the_roll(job)
            self._next_roll_call = now + max(0.5, 50 * (time.monotonic() - now))
        is_quiet = self._bell.phase == live.QUIET or self._bell == self._first_bell
        if self._death and is_quiet and now >= self._next_inquest:
            self._hold_inquest(self._death)

    def look_back(self) -> None:
        """The ranks may have ended the job between two looks."""
        bell = live.read_bell(self._run)
        self.must_end_job |= bell != self._first_bell and bell.phase == live.ENDING
