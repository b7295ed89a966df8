"""The types of a report: findings, forks and coverage."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterable, NamedTuple

from forkguard.catalogue import Advice
from forkguard.records.reader import Unguarded
from forkguard.records.sites import ForkEvent, Frame

if TYPE_CHECKING:
    from forkguard.diagnosis.calls.divergence import Comparison
    from forkguard.diagnosis.endings.model import Ending
    from forkguard.diagnosis.fates import Children
    from forkguard.diagnosis.stalls.model import Stall
    from forkguard.diagnosis.timeline.model import Timeline
    from forkguard.records.trips import Trip

ERROR_VERDICTS = ("will-abort", "unsafe")
_SEVERITIES_REACHING = {"error": ("error",), "warning": ("error", "warning"), "never": ()}


class Fork(NamedTuple):
    """All forks from one source line with one outcome, summed over all processes."""

    where: Frame | None
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    total: int
    total_is_exact: bool  # False if a process was killed, or still runs.
    first: ForkEvent
    workers: tuple[str, ...] = ()  # Ray's tasks and actors, where they have no rank


class Finding(NamedTuple):
    problem: str
    severity: str
    title: str
    advice: Advice
    ranks: tuple[int, ...] = ()  # the ranks to blame
    total: int = 1
    where: Frame | None = None
    fork: Fork | None = None  # None for a stall, and for a finding from a log or from doctor.
    stall: Stall | None = None
    accepted: str | None = None  # what accepts it: "the baseline" or "the rule pkg.data"
    trip: Trip | None = None  # what the first of the fork's children did
    line: str | None = None  # the text at `where`, unless there is a fork
    comparison: Comparison | None = None  # the ranks' calls around their first divergence

    @property
    def source(self) -> str | None:
        """The text of the blamed line."""
        return self.fork.first.source if self.fork else self.line

    @property
    def assumed(self) -> str | None:
        """The profile from which the finding was predicted, under --assume."""
        return self.fork.first.assessment.values.get("profile") if self.fork else None


def reaches(findings: Iterable[Finding], level: str) -> bool:
    """Whether any finding that is not accepted is at least as severe as the --fail-on level."""
    severities = _SEVERITIES_REACHING[level]
    return any(finding.severity in severities and not finding.accepted for finding in findings)


class BaselineEntry(NamedTuple):
    """Identifies a finding without a line number, so that it still matches after an edit."""

    problem: str
    file: str
    function: str
    source: str


class Coverage(NamedTuple):
    processes: int
    ranks_seen: tuple[int, ...]
    ranks_unseen: tuple[int, ...]
    world_size: int | None
    unguarded: tuple[Unguarded, ...]
    damaged_lines: int
    lost_dangers: int  # processes that could not record a dangerous fork
    unlisted_forks: int  # safe forks in short-lived children, which are only counted
    files_past_limits: int = 0


class Report(NamedTuple):
    directory: str
    run: str | None
    started: float | None
    findings: tuple[Finding, ...]
    forks: tuple[Fork, ...]
    settings: tuple[str, ...]  # "NAME=value", for each variable that fix mode set
    coverage: Coverage
    notes: tuple[str, ...]  # what the report does not cover
    assumed: str | None = None  # the profile of --assume
    hazard_processes: int = 0  # processes that started MPI or the like, where the profile applies
    stale: tuple[BaselineEntry, ...] = ()  # baseline entries that match no finding
    timeline: Timeline | None = None  # only for the HTML report
    unseen_job: str | None = None  # the evidence, if the job itself ran unguarded
    ending: Ending | None = None  # if the job has failed
    children: Children | None = None  # None in the summary of a job that succeeded
    jobs: tuple[str, ...] = ()  # the scheduler's ids
    uid: int | None = None

    @property
    def blindness(self) -> str | None:
        """Say which part of the job was not seen, if that means that findings may be missing."""
        if self.coverage.processes == 0:
            return "No process was seen, so nothing is known of this job's forks."
        if self.unseen_job:
            return self.unseen_job
        if self.coverage.lost_dangers:
            return "A dangerous fork could not be recorded."
        if self.coverage.files_past_limits:
            return "A record file is too large or too damaged to be read whole."
        if self.assumed and not self.hazard_processes:
            return (
                "No process started MPI, Horovod or torch.distributed, or called "
                f"forkguard.mark_hazard(), so no fork was judged by the profile {self.assumed}."
            )
        return None

    def reaches(self, level: str) -> bool:
        """Whether --fail-on is reached. A job that was not fully seen also reaches it."""
        return bool(self.blindness and level != "never") or reaches(self.findings, level)
