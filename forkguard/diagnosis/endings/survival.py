"""Which messages the job outlived: it caught the error, or its launcher started it again."""

from __future__ import annotations

from typing import Iterable

from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.logs.matches import Match, Matches
from forkguard.diagnosis.logs.programs import job, launchers
from forkguard.diagnosis.logs.programs.launchers import has_advanced


def _last_lines(matches: Iterable[Match]) -> dict[str, int]:
    return {m.quote.file: m.last_line for m in sorted(matches, key=lambda m: m.last_line)}


class Survival:
    """Lines of different files have no order, so each table is by file."""

    def __init__(self, matches: Matches) -> None:
        progress = sorted(matches.of(job.PROGRESS), key=lambda m: (m.times > 1, m.last_line))
        self._any_progress = {match.quote.file: match for match in progress}
        self._own_progress = {(match.quote.file, match.rank): match for match in progress}
        self._finishes = _last_lines(matches.of(job.FINISH))
        self._dead = {r for d in launchers.unforced_deaths(matches) for r in d.named_ranks}
        self._tables = _last_lines(matches.of(launchers.ROOT_CAUSE))
        closings = matches.of(launchers.TORCHRUN_FAILED, launchers.PREEMPTION)
        # Equal lines are merged, so the first occurrence stands for all but the last.
        closings += [match._replace(last_line=match.quote.line) for match in closings]
        self._restarts = _last_lines(filter(self._is_restart, closings))
        failures = self.current(matches.of(*launchers.DEATHS, *launchers.SCHEDULER_KILLS))
        self._failures = {match.quote.file for match in failures}
        stops = self.current(matches.of(launchers.SLURM_CANCELLED, *launchers.SCHEDULER_KILLS))
        self._stops = {
            file: min(map(self._first_line, same))
            for file, same in group_by(stops, lambda match: match.quote.file).items()
        }

    def _is_restart(self, closing: Match) -> bool:
        """torchrun prints its table only when it gives up. Steps after that are another stream."""
        file = closing.quote.file
        progress, finish = self._any_progress.get(file), self._finishes.get(file, 0)
        resumed = progress.last_line if progress and has_advanced(progress, closing) else finish
        return (
            resumed > closing.last_line
            and not closing.last_line < self._tables.get(file, 0) < resumed
        )

    def _first_line(self, match: Match) -> int:
        is_current = match.quote.line > self._restarts.get(match.quote.file, 0)
        return match.quote.line if is_current else match.last_line

    def current(self, matches: Iterable[Match]) -> list[Match]:
        """Leave out the messages of attempts before the last restart."""
        return [m for m in matches if m.last_line > self._restarts.get(m.quote.file, 0)]

    def _has_progress_after(self, match: Match) -> bool:
        progress = self._any_progress.get(match.quote.file)
        return bool(progress and has_advanced(progress, match))

    def has_finished_after(self, match: Match) -> bool:
        """A script may print that it is done after its launcher has failed."""
        file = match.quote.file
        return match.last_line < self._finishes.get(file, 0) and file not in self._failures

    def _was_outlived(self, match: Match) -> bool:
        own = self._own_progress.get((match.quote.file, match.rank))
        if self.has_finished_after(match) or (own and has_advanced(own, match)):
            return True
        # The others' buffered steps appear late, so they do not outweigh this rank's death.
        return match.rank not in self._dead and self._has_progress_after(match)

    def stands(self, match: Match) -> bool:
        """Whether it may have ended the job: it was not outlived, and is no effect of a stop."""
        file = match.quote.file
        if not self.current([match]) or self._first_line(match) > self._stops.get(
            file, match.last_line
        ):
            return False
        return match.kind.is_final or not self._was_outlived(match)
