"""What a diagnosis consists of. Renderers know these types and nothing else."""

from __future__ import annotations

from typing import Iterable, Mapping, NamedTuple

from forkguard.catalogue import Advice
from forkguard.sites import ForkEvent, Frame, NativeFrame

_SEVERITIES_REACHING = {"error": ("error",), "warning": ("error", "warning"), "never": ()}


class Fork(NamedTuple):
    """The forks from one place with one outcome, over all processes."""

    where: Frame | None
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    total: int
    total_is_exact: bool  # Else a process was killed, or still runs, with repeats unwritten.
    first: ForkEvent


class Stack(NamedTuple):
    """The threads, of any number of processes, that are in one place."""

    ranks: tuple[int, ...]
    processes: tuple[tuple[str, int], ...]  # hosts and pids
    role: str  # rank, child or other
    program: str
    thread: str | None  # the name of one of them; None for main threads
    threads: int
    doing: str
    where: Frame | None = None
    source: str | None = None
    python_stack: tuple[Frame, ...] = ()
    native_stack: tuple[NativeFrame, ...] = ()
    obstacle: str | None = None  # why a stack is missing


class Waiting(NamedTuple):
    ranks: tuple[int, ...]
    call: str
    tensor: str | None
    where: Frame | None


class Missing(NamedTuple):
    ranks: tuple[int, ...]
    state: str
    cause: str
    where: Frame | None


class Stall(NamedTuple):
    outcome: str  # open, cleared, failed, or ended by --kill-on-stall
    began: float
    waited: float
    source: str | None
    waiting: tuple[Waiting, ...]
    missing: tuple[Missing, ...]
    stacks: tuple[Stack, ...]  # of the missing ranks and their children


class Snapshot(NamedTuple):
    directory: str
    ranks: tuple[int, ...]
    world_size: int | None
    stacks: tuple[Stack, ...]
    notes: tuple[str, ...]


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


class Unguarded(NamedTuple):
    program: str
    reason: str
    is_helper: bool  # A child that a guarded process started, not the command or a rank itself.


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


class Moment(NamedTuple):
    """Something that the ranks of a lane did. Times count from each rank's own start."""

    kind: str  # fabric, hazard, fork, restart, death, stall or exit
    severity: str  # error, warning or none
    text: str
    place: Frame | str | None
    start: float  # of the earliest rank's first time
    end: float  # of the latest rank's first time
    total: int = 1
    total_is_exact: bool = True


class Lane(NamedTuple):
    """Ranks that did the same things, or the processes that have no rank."""

    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    programs: tuple[str, ...]
    moments: tuple[Moment, ...]


class Branch(NamedTuple):
    """Processes that look alike, and so do their children."""

    program: str
    processes: tuple[tuple[str, int], ...]  # hosts and pids
    ranks: tuple[int, ...]  # if they are the ranks themselves
    remarks: tuple[tuple[str, str], ...]  # severities and texts
    forks: int
    children: tuple[Branch, ...]


class Timeline(NamedTuple):
    lanes: tuple[Lane, ...]  # the troubled and the rare first
    tree: tuple[Branch, ...]
    other_stacks: Mapping[float, tuple[Stack, ...]]  # by Stall.began: what Stall.stacks leaves out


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

    @property
    def blindness(self) -> str | None:
        """Why a lack of findings would prove nothing."""
        if self.coverage.processes == 0:
            return "No process was seen, so nothing is known of this job's forks."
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
