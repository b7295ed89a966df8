"""Which messages of an attempt the job outlived, and which only follow from its stop."""

from __future__ import annotations

from forkguard.diagnosis.logs.matches import Match, Matches, first_lines, last_lines, ranks_named
from forkguard.diagnosis.logs.programs import job, launchers, outcome, silence
from forkguard.diagnosis.logs.programs.outcome import has_advanced


class Survival:
    def __init__(self, matches: Matches) -> None:
        progress = sorted(matches.of(job.PROGRESS), key=lambda m: (m.times > 1, m.last_line))
        self._any_progress = {match.quote.file: match for match in progress}
        self._own_progress = {(match.quote.file, match.rank): match for match in progress}
        self._dead = ranks_named(outcome.unforced_deaths(matches))
        self._stops = first_lines(matches.of(*launchers.SCHEDULER_STOPS))
        first_deaths = outcome.first_deaths(matches)
        # A script may print that it is done after its launcher has failed.
        has_failed = self._dead or first_deaths or matches.has(*launchers.SCHEDULER_KILLS)
        self._finishes = {} if has_failed else last_lines(matches.of(job.FINISH))
        self.has_finished = any(
            line >= getattr(self._any_progress.get(file), "last_line", 0)
            for file, line in self._finishes.items()
        )
        # The seconds between the job's last dated line and the scheduler's stop.
        self.silence = silence.before_stop(matches)
        # Steps in another file cannot be ordered. Before a stop, assume that they came later.
        is_quiet = not (first_deaths or matches.where(lambda kind: kind.is_witness))
        was_silent = self.silence is not None and self.silence > silence.LONGEST_STEP
        self._may_have_run_on = bool(self._stops and progress and is_quiet and not was_silent)

    def has_finished_after(self, match: Match) -> bool:
        """A finish in another file counts too, since no launcher reports a failure."""
        own = self._finishes.get(match.quote.file)
        return match.last_line < own if own else self.has_finished

    def was_outlived(self, match: Match) -> bool:
        file = match.quote.file
        own, anyones = self._own_progress.get((file, match.rank)), self._any_progress.get(file)
        # After its finish, a job's libraries often complain as they shut down.
        if self.has_finished_after(match) or (self.has_finished and not match.where):
            return True
        if not anyones:
            return self._may_have_run_on
        # The others' buffered steps appear late, so they do not outweigh this rank's death.
        progress = own if match.rank in self._dead else anyones
        return any(each and has_advanced(each, match) for each in (own, progress))

    def stands(self, match: Match) -> bool:
        """Whether it may have ended the job."""
        if match.quote.line > self._stops.get(match.quote.file, match.last_line):
            return False
        return match.kind.is_final or not self.was_outlived(match)
