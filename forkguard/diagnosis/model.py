"""What a diagnosis consists of."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterable, NamedTuple

from forkguard.catalogue import Advice
from forkguard.records.reader import Unguarded
from forkguard.records.sites import ForkEvent, Frame

if TYPE_CHECKING:
    from forkguard.diagnosis.stalls.model import Stall
    from forkguard.diagnosis.timeline_model import Timeline

ERROR_VERDICTS = ("will-abort", "unsafe")
_SEVERITIES_REACHING = {"error": ("error",), "warning": ("error", "warning"), "never": ()}


class Fork(NamedTuple):
    """The forks from one place with one outcome, over all processes."""

    where: Frame | None
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    total: int
    total_is_exact: bool  # Else a process was killed, or still runs, with repeats unwritten.
    first: ForkEvent


class Finding(NamedTuple):
    problem: str
    severity: str
    title: str
    advice: Advice
    ranks: tuple[int, ...] = ()  # to blame
    total: int = 1
    where: Frame | None = None
    fork: Fork | None = None  # Only records know the fork itself.
    stall: Stall | None = None
    accepted: str | None = None  # by what: "the baseline", "the rule pkg.data"

    @property
    def source(self) -> str | None:
        """The text of the blamed line."""
        return self.fork.first.source if self.fork else self.stall.source if self.stall else None

    @property
    def assumed(self) -> str | None:
        """The profile that the finding rests on."""
        return self.fork.first.assessment.values.get("profile") if self.fork else None


def reaches(findings: Iterable[Finding], level: str) -> bool:
    """Whether a finding that is not accepted is as severe as a --fail-on level."""
    severities = _SEVERITIES_REACHING[level]
    return any(finding.severity in severities and not finding.accepted for finding in findings)


class Entry(NamedTuple):
    """Of a baseline."""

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
    unlisted_forks: int  # safe ones, in short-lived children
    files_past_limits: int = 0


class Report(NamedTuple):
    directory: str
    run: str | None
    started: float | None
    findings: tuple[Finding, ...]
    forks: tuple[Fork, ...]
    settings: tuple[str, ...]  # "NAME=value", for each variable that fix mode set
    coverage: Coverage
    notes: tuple[str, ...]  # what the report cannot vouch for
    assumed: str | None = None  # the profile
    hazard_processes: int = 0  # that got to the point from which the profile holds
    stale: tuple[Entry, ...] = ()  # the baseline's entries that fit no finding
    timeline: Timeline | None = None  # only on request
    unseen_job: str | None = None  # what shows that the job itself ran out of our sight

    @property
    def blindness(self) -> str | None:
        """Why a lack of findings would prove nothing."""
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
        """Whether --fail-on is reached. To have been blind is no pass."""
        return bool(self.blindness and level != "never") or reaches(self.findings, level)
