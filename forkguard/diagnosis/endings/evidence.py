"""The questions that rules ask, with the same answers for a log and for a run's records."""

from __future__ import annotations

import signal
from functools import cached_property
from typing import Collection, Iterable, Sequence

from forkguard._util.ranks import MAX_WORLD_SIZE
from forkguard.diagnosis.endings.attempts import last_attempt
from forkguard.diagnosis.endings.survival import Survival
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.logs.matches import Kind, Match, Matches, total
from forkguard.diagnosis.logs.programs import job, launchers, silence, tracebacks
from forkguard.records.sites import Frame

# Only records show these. The named rank is the one that it is about.
FINISHED = Kind(is_final=True)  # A rank exited with 0.
UNRECORDED = Kind(is_final=True)  # A rank is gone, and no guarded parent saw how.
CHILD_DEATH = Kind(is_final=True)  # Its detail is as a death's. Its field is the fork's line.

_WITH_LOCAL_RANK = (
    launchers.TORCHRUN_FAILED,
    launchers.LIGHTNING_DEATH,
    launchers.SPAWN_DEATH,
    launchers.SPAWN_EXCEPTION,
)
_MOST_GPUS = 8  # of one host
_NEAREST_TRACEBACK = 64  # lines


class Evidence:
    def __init__(self, matches: Matches, *, is_complete: bool, is_recorded: bool = False) -> None:
        self.matches = matches = last_attempt(matches)
        self.is_recorded = is_recorded
        self.is_complete = is_complete  # False if a witness may have gone unread
        self.survival = Survival(matches)
        self.is_torchrun = launchers.is_torchrun(matches)

    def standing(self, *kinds: Kind) -> list[Match]:
        """Return the messages that may have ended the job, the earliest first."""
        return sorted(filter(self.survival.stands, self.matches.of(*kinds)), key=_position)

    def current(self, *kinds: Kind) -> list[Match]:
        """Return all of the last attempt: a scheduler also prints after it has stopped the job."""
        return sorted(self.matches.of(*kinds), key=_position)

    @cached_property
    def _are_labels_ranks(self) -> bool:
        """Under torchrun on several hosts, a label is a node's number or a local rank."""
        entries = self.matches.of(launchers.TORCHRUN_ENTRY)
        is_labelled = any(
            match.rank is not None and not match.is_rank_global
            for match in self.matches.of(launchers.TORCHRUN_PID, launchers.TORCHRUN_FAILED)
        )
        is_one_host = all(str(entry.named_ranks[0]) == entry.fields[0] for entry in entries)
        return not launchers.has_inner_launcher(self.matches) or (
            bool(entries) and is_one_host and not is_labelled
        )

    @cached_property
    def _local_labels(self) -> set[int]:
        """torchrun's --tee can write "[rank2]:" for the local rank 2."""
        entries = [e for e in self.matches.of(launchers.TORCHRUN_ENTRY) if e.fields[0]]
        first = min((entry.named_ranks[0] - int(entry.fields[0]) for entry in entries), default=0)
        return {int(entry.fields[0]) for entry in entries if int(entry.fields[0]) < first}

    @cached_property
    def _kinds_that_name_writers(self) -> set[Kind]:
        """The rank in a text counts inside a group. So it must stand alone, and only once."""
        by_kind = group_by(self.matches.where(lambda kind: kind.names_writer), lambda m: m.kind)
        return {
            kind
            for kind, same in by_kind.items()
            if not any(self._label(match) is not None for match in same)
            and len({m.named_ranks for m in same})
            == len({(m.named_ranks, m.fields[0]) for m in same})
        }

    def _label(self, match: Match) -> int | None:
        is_rank = match.is_rank_global or self._are_labels_ranks
        return match.rank if is_rank and match.rank not in self._local_labels else None

    def writer(self, match: Match) -> int | None:
        if match.named_ranks and match.kind in self._kinds_that_name_writers:
            return match.named_ranks[0]
        return self._label(match)

    def writers(self, matches: Iterable[Match]) -> set[int]:
        return {rank for rank in map(self.writer, matches) if rank is not None}

    @cached_property
    def testimony(self) -> list[Match]:
        """The messages of witnesses."""
        return sorted(
            filter(self.survival.stands, self.matches.where(lambda kind: kind.is_witness)),
            key=_position,
        )

    @cached_property
    def witnesses(self) -> set[int]:
        return self.writers(self.testimony)

    @cached_property
    def has_unnamed_witness(self) -> bool:
        """A launcher may repeat its ranks' messages without their labels."""
        named = {match.kind for match in self.testimony if self.writer(match) is not None}
        return any(match.kind not in named for match in self.testimony)

    @cached_property
    def exceptions(self) -> list[Match]:
        """Each rank's last exception of its own, unless that came after it was a witness.

        A rank that goes on to be a witness had caught it, unless it fails in that very handler.
        """
        testified: dict[tuple[str, int | None], int] = {}
        for match in self.testimony:
            testified.setdefault((match.quote.file, self.writer(match)), match.quote.line)
        last = {}
        for match in sorted(self.standing(*tracebacks.OWN_EXCEPTIONS), key=lambda m: m.last_line):
            writer = match.quote.file, self.writer(match)
            line = None if writer[1] is None else testified.get(writer)
            if line is None or (
                match.quote.line < line and tracebacks.HAS_SEQUEL in match.conditions
            ):
                last[match.quote.file, match.rank] = match
        return sorted(last.values(), key=_position)

    @cached_property
    def stops(self) -> list[Match]:
        """The deaths of processes that were told to stop."""
        return list(filter(launchers.is_stop, self.current(*launchers.DEATHS)))

    @property
    def is_stopped(self) -> bool:
        """Whether the whole job was stopped from outside."""
        return bool(self.current(*launchers.SCHEDULER_KILLS)) or any(
            not stop.named_ranks for stop in self.stops
        )

    @cached_property
    def silence(self) -> int | None:
        """The seconds between the job's last dated line and the scheduler's stop."""
        return silence.before_stop(self.matches)

    @cached_property
    def deaths(self) -> list[Match]:
        """The deaths that neither the launcher nor another rank is known to have caused."""
        deaths = filter(self.survival.stands, launchers.unforced_deaths(self.matches))
        return [
            death._replace(named_ranks=ranks)
            for death in map(self._with_global_rank, deaths)
            if (ranks := tuple(r for r in death.named_ranks if r not in self.witnesses))
            or not death.named_ranks
        ]

    @cached_property
    def announced(self) -> set[int]:
        """The ranks that have printed their number in the job."""
        lines = self.matches.of(job.WORLD_SIZE, job.NCCL_RANK)
        return {r for m in lines if int(m.detail) == self.stated_size for r in m.named_ranks}

    @cached_property
    def _is_one_host(self) -> bool:
        tasks = {
            task for death in self.matches.of(launchers.SRUN_DEATH) for task in death.named_ranks
        }
        if self.is_torchrun:
            return self.stated_size == self._torchrun_processes
        is_whole = (
            not self.others(self.announced) if self.announced else self.world_size <= _MOST_GPUS
        )
        return is_whole and len(self.hosts) < 2 and not tasks - {0}

    def _with_global_rank(self, death: Match) -> Match:
        is_local = death.kind in _WITH_LOCAL_RANK and death.fields[0] and self._is_one_host
        return death._replace(named_ranks=(int(death.fields[0]),)) if is_local else death

    def may_be_witness(self, death: Match) -> bool:
        """A timeout makes a rank abort or exit, and its message may be missing or unlabelled."""
        number, status = launchers.exit_of(death)
        if number and number != signal.SIGABRT:
            return False
        if self.is_recorded:
            return "may-be-witness" in death.conditions or self.has_timeout
        has_watchdog = self.is_torchrun or self.matches.has(job.NCCL_RANK)
        is_unclear = self.has_unnamed_witness or self.has_timeout
        return is_unclear or bool(number) or (has_watchdog and status == 1)

    @cached_property
    def has_timeout(self) -> bool:
        """Whether a witness says more than that it lost a peer, which may then be a witness too."""
        lost = (*launchers.PEER_LOST, tracebacks.COMMUNICATION_ERROR)
        return any(match.kind not in lost for match in self.testimony)

    def owners(self, messages: Sequence[Match], death_type: str = "exit") -> set[int]:
        """Return the ranks that wrote these fatal messages, or else those that died of one."""
        ranks = self.writers(messages)
        if ranks or self.has_unnamed_witness:
            return ranks
        spawned = map(self._with_global_rank, self.current(launchers.SPAWN_EXCEPTION))
        deaths = [*spawned] or [d for d in self.deaths if launchers.death_type(d) == death_type]
        dead = {rank for death in deaths for rank in death.named_ranks}
        if total(messages) >= len(dead):
            return dead
        is_first = deaths[:1] == self.deaths[:1] and len(deaths[0].named_ranks) == 1
        return set(deaths[0].named_ranks) if is_first else set()

    def traceback_of(self, message: Match) -> Match | None:
        """Return the exception or the dump that goes with a message."""
        near = [
            match
            for match in self.matches.of(*tracebacks.WITH_STACK)
            if (match.quote.file, match.rank) == (message.quote.file, message.rank)
            and abs(match.quote.line - message.quote.line) < _NEAREST_TRACEBACK
        ]
        line = message.quote.line
        return min(near, key=lambda m: (not m.where, abs(m.quote.line - line)), default=None)

    def place_of(self, messages: Sequence[Match]) -> Frame | None:
        traceback = self.traceback_of(messages[0]) if messages else None
        return traceback.where if traceback else None

    @cached_property
    def _torchrun_processes(self) -> int:
        return len({match.detail for match in self.current(launchers.TORCHRUN_PID)})

    @cached_property
    def _reported_ranks(self) -> set[int]:
        """The ranks whose end the launcher or the records report."""
        ends = [*launchers.rank_deaths(self.matches), *self.matches.of(FINISHED, UNRECORDED)]
        return {rank for end in ends for rank in end.named_ranks}

    @cached_property
    def _highest_rank(self) -> int:
        return max(self.witnesses | self._reported_ranks, default=-1)

    @cached_property
    def stated_size(self) -> int | None:
        """The largest size that the job printed: a smaller one is a group's, or srun's nodes."""
        sizes = [int(match.detail) for match in self.matches.of(job.WORLD_SIZE, job.NCCL_RANK)]
        size = max(sizes, default=0)
        return size if max(0, self._highest_rank) < size <= MAX_WORLD_SIZE else None

    @cached_property
    def world_size(self) -> int:
        """Unless it is stated, this is a lower bound."""
        highest = max(self._highest_rank, *self._writing_ranks, -1)
        return self.stated_size or max(highest + 1, self._torchrun_processes)

    @cached_property
    def _writing_ranks(self) -> set[int]:
        return self.writers(self.matches.of(job.WRITER))

    def others(self, ranks: Collection[int]) -> set[int]:
        return set(range(self.world_size)).difference(ranks)

    def only_other_rank(self, ranks: Collection[int]) -> set[int]:
        """Return the one rank that is not among these, if its silence proves anything.

        A launcher kills slower witnesses before they print, so of two silent ranks neither is
        named. Nor is one whose lines may be cut off, or in another host's log.
        """
        others = self.others(ranks)
        ends = self.current(*launchers.DEATHS, *launchers.SCHEDULER_KILLS, FINISHED, UNRECORDED)
        has_ended = any(end.kind is not launchers.SHELL_DEATH for end in ends)
        has_own_files = len({match.quote.file for match in self.testimony}) == len(ranks) > 1
        if len(others) != 1 or not (ranks and (has_ended or has_own_files) and self.is_complete):
            return set()
        if self.is_recorded or others <= self._reported_ranks:
            return others & self._reported_ranks
        if others <= self._writing_ranks | self.announced:
            return others
        has_all = (
            self._torchrun_processes >= self.world_size if self.is_torchrun else self.stated_size
        )
        return others if has_all and has_ended else set()

    def silent_rank(self) -> set[int]:
        """Return the rank that all others waited for, unless it failed by itself as they did."""
        failed = {rank for death in self.deaths for rank in death.named_ranks}
        return self.only_other_rank(self.witnesses) - failed

    def lost_rank(self) -> set[int]:
        """Return the rank that all others lost. One that exits with 0 is not in torchrun's lists,
        so there this takes a stated size."""
        is_clear = (self.stated_size or not self.is_torchrun) and not (
            self.has_timeout or self.has_unnamed_witness
        )
        has_lost = self.standing(*launchers.PEER_LOST)
        return self.only_other_rank(self.witnesses) if is_clear and has_lost else set()

    def is_whole(self, match: Match, rank: int) -> bool:
        """Whether a rank at the end of a message cannot be the start of a number that was cut."""
        lines = match.detail.count("\n") + 2
        is_at_end = match.quote.line + lines >= self.matches.last_lines.get(match.quote.file, 0)
        return self.is_recorded or not (is_at_end and 0 < 10 * rank < self.world_size)

    @cached_property
    def hosts(self) -> dict[str, set[int]]:
        """The ranks of each host, as far as NCCL has printed them."""
        hosts: dict[str, set[int]] = {}
        for match in self.matches.of(job.NCCL_RANK):
            if int(match.detail) == self.stated_size:
                hosts.setdefault(match.fields[0].partition(".")[0], set()).update(match.named_ranks)
        return hosts


def _position(match: Match) -> int:
    return match.quote.line
