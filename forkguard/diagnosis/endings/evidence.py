"""The questions that rules ask, with the same answers for a log and for a run's records."""

from __future__ import annotations

import signal
from functools import cached_property
from typing import Iterable, Sequence

from forkguard.diagnosis.endings.attempts import last_attempt
from forkguard.diagnosis.endings.roster import Roster
from forkguard.diagnosis.endings.survival import Survival
from forkguard.diagnosis.logs.matches import Kind, Match, Matches, first_place, ranks_named, total
from forkguard.diagnosis.logs.programs import job, launchers, outcome, tracebacks
from forkguard.diagnosis.logs.programs.labels import Labels
from forkguard.records.sites import Frame

# Only records show it. Its detail is as a death's, and its field is the fork's line.
CHILD_DEATH = Kind(is_final=True)

_NEAREST_TRACEBACK = 64  # lines


class Evidence:
    def __init__(self, matches: Matches, *, is_complete: bool, is_recorded: bool = False) -> None:
        self.matches = matches = last_attempt(matches)
        self.is_recorded = is_recorded
        self.is_complete = is_complete  # False if a witness may have gone unread
        self.survival = Survival(matches)
        self.silence = self.survival.silence
        self.is_torchrun = outcome.is_torchrun(matches)
        labels = Labels(matches)
        self.writer = labels.writer
        messages = matches.where(lambda kind: kind.is_witness)
        self.testimony = sorted(filter(self.survival.stands, messages), key=_position)
        self.witnesses = self.writers(self.testimony)
        self.roster = Roster(matches, labels, self.witnesses)

    def standing(self, *kinds: Kind) -> list[Match]:
        """Return the messages that may have ended the job, the earliest first."""
        return sorted(filter(self.survival.stands, self.matches.of(*kinds)), key=_position)

    def current(self, *kinds: Kind) -> list[Match]:
        """Return all of the last attempt: a scheduler also prints after it has stopped the job."""
        return sorted(self.matches.of(*kinds), key=_position)

    def writers(self, matches: Iterable[Match]) -> set[int]:
        return {rank for rank in map(self.writer, matches) if rank is not None}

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
        return list(filter(outcome.is_stop, self.current(*launchers.DEATHS)))

    @property
    def is_stopped(self) -> bool:
        """Whether the whole job was stopped from outside."""
        is_cancelled = self.matches.has(*launchers.SCHEDULER_STOPS)
        return is_cancelled or any(not stop.named_ranks for stop in self.stops)

    @cached_property
    def deaths(self) -> list[Match]:
        """The deaths that neither the launcher nor another rank is known to have caused."""
        deaths = filter(self.survival.stands, outcome.unforced_deaths(self.matches))
        return [
            death._replace(named_ranks=ranks)
            for death in map(self.roster.with_global_rank, deaths)
            if (ranks := tuple(r for r in death.named_ranks if r not in self.witnesses))
            or not death.named_ranks
        ]

    def may_be_witness(self, death: Match) -> bool:
        """A timeout makes a rank abort or exit, and its message may be missing or unlabelled."""
        number, status = outcome.exit_of(death)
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
        spawned = map(self.roster.with_global_rank, self.current(launchers.SPAWN_EXCEPTION))
        deaths = [*spawned] or [d for d in self.deaths if outcome.death_type(d) == death_type]
        dead = ranks_named(deaths)
        if total(messages) >= len(dead):
            return dead
        is_first = deaths[:1] == self.deaths[:1] and len(deaths[0].named_ranks) == 1
        return set(deaths[0].named_ranks) if is_first else set()

    def place_of(self, messages: Sequence[Match]) -> Frame | None:
        """Return the line in the nearest exception or dump of the first message's writer."""
        if not messages:
            return None
        message = messages[0]
        near = [
            match
            for match in self.matches.of(*tracebacks.WITH_STACK)
            if (match.quote.file, match.rank) == (message.quote.file, message.rank)
            and abs(match.quote.line - message.quote.line) < _NEAREST_TRACEBACK
        ]
        line = message.quote.line
        nearest = sorted(near, key=lambda match: abs(match.quote.line - line))
        return first_place(nearest)

    @cached_property
    def _only_non_witness(self) -> set[int]:
        files = {match.quote.file for match in self.testimony}
        have_own_files = len(files) == len(self.witnesses) > 1
        only = self.roster.only_other(self.witnesses, have_own_files=have_own_files)
        if self.is_recorded:  # A rank with no records may have timed out too.
            only &= self.roster.with_end
        return only if self.is_complete else set()

    @cached_property
    def silent_rank(self) -> set[int]:
        """The rank that all others waited for, unless it failed by itself as they did."""
        return self._only_non_witness - ranks_named(self.deaths)

    @cached_property
    def lost_rank(self) -> set[int]:
        """The rank that all others lost. torchrun's lists leave out one that exits with 0, so they
        do not give the job's size."""
        has_size = self.roster.stated_size or not self.is_torchrun
        is_clear = has_size and not (self.has_timeout or self.has_unnamed_witness)
        return self._only_non_witness if is_clear and self.standing(*launchers.PEER_LOST) else set()

    def is_whole(self, match: Match, rank: int) -> bool:
        """Whether a rank at the end of a message cannot be the start of a number that was cut."""
        lines = match.detail.count("\n") + 2
        is_at_end = match.quote.line + lines >= self.matches.last_lines.get(match.quote.file, 0)
        return self.is_recorded or not (is_at_end and 0 < 10 * rank < self.roster.size)


def _position(match: Match) -> int:
    return match.quote.line
