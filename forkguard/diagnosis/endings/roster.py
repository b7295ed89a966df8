"""Which ranks the job has, and whether the evidence covers them all."""

from __future__ import annotations

from typing import Collection

from forkguard._util.ranks import MAX_WORLD_SIZE
from forkguard.diagnosis.logs.matches import Kind, Match, Matches, ranks_named
from forkguard.diagnosis.logs.programs import job, launchers, outcome
from forkguard.diagnosis.logs.programs.labels import Labels

# Only records show these. The named rank is the one that it is about.
FINISHED = Kind(is_final=True)  # A rank exited with 0.
UNRECORDED = Kind(is_final=True)  # A rank is gone, and no guarded parent saw how.

_WITH_LOCAL_RANK = (
    launchers.TORCHRUN_FAILED,
    launchers.LIGHTNING_DEATH,
    launchers.SPAWN_DEATH,
    launchers.SPAWN_EXCEPTION,
)
_MOST_GPUS = 8  # of one host


class Roster:
    def __init__(self, matches: Matches, labels: Labels, witnesses: set[int]) -> None:
        self._is_torchrun = outcome.is_torchrun(matches)
        self._torchrun_processes = len({m.detail for m in matches.of(launchers.TORCHRUN_PID)})
        ends = [*outcome.rank_deaths(matches), *matches.of(FINISHED, UNRECORDED)]
        self.with_end = ranks_named(ends)
        self._has_ended = matches.has(launchers.SRUN_DEATH, *launchers.SCHEDULER_KILLS) or any(
            end.kind is not launchers.SHELL_DEATH for end in ends
        )
        writers = map(labels.writer, matches.of(job.WRITER))
        self._writers = {rank for rank in writers if rank is not None}

        # The largest size that the job printed: a smaller one is a group's, or srun's nodes.
        sizes = matches.of(job.WORLD_SIZE, job.NCCL_RANK)
        size = max((int(match.detail) for match in sizes), default=0)
        highest = max(witnesses | self.with_end, default=0)
        self.stated_size = size if highest < size <= MAX_WORLD_SIZE else None
        at_least = max(highest + 1, max(self._writers, default=0) + 1, self._torchrun_processes)
        self.size = self.stated_size or min(at_least, MAX_WORLD_SIZE)

        of_job = [match for match in sizes if int(match.detail) == self.stated_size]
        self.announced = ranks_named(of_job)
        self.hosts: dict[str, set[int]] = {}  # as far as NCCL has printed them
        for match in (match for match in of_job if match.kind is job.NCCL_RANK):
            host = match.fields[0].partition(".")[0]
            self.hosts.setdefault(host, set()).update(match.named_ranks)
        self._is_one_host = self._has_one_host(matches)

    def _has_one_host(self, matches: Matches) -> bool:
        if self._is_torchrun:
            return self.stated_size == self._torchrun_processes
        tasks = ranks_named(matches.of(launchers.SRUN_DEATH))
        has_all = len(self.announced) == self.size if self.announced else self.size <= _MOST_GPUS
        return has_all and len(self.hosts) < 2 and tasks <= {0}

    def with_global_rank(self, death: Match) -> Match:
        is_local = death.kind in _WITH_LOCAL_RANK and death.fields[0] and self._is_one_host
        return death._replace(named_ranks=(int(death.fields[0]),)) if is_local else death

    def others(self, ranks: Collection[int]) -> set[int]:
        return set(range(self.size)).difference(ranks)

    def only_other(self, ranks: Collection[int], *, have_own_files: bool = False) -> set[int]:
        """Return the one rank that is not among these, if its silence proves anything.

        A launcher kills slower witnesses before they print, so of two silent ranks neither is
        named. Nor is one whose lines may be cut off, or in another host's log.
        """
        others = self.others(ranks)
        if len(others) != 1 or not ranks or not (self._has_ended or have_own_files):
            return set()
        if others <= self.with_end | self._writers | self.announced:
            return others
        has_all = self._torchrun_processes >= self.size if self._is_torchrun else self.stated_size
        return others if has_all and self._has_ended else set()
