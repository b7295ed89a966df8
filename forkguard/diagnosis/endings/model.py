"""What each module in kinds/ provides, and the account that is made of it."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Callable, Collection, Mapping, NamedTuple, Sequence

from forkguard.catalogue import Advice
from forkguard.catalogue.terms import Line, next_step
from forkguard.records.sites import Frame

if TYPE_CHECKING:
    from forkguard.diagnosis.endings.evidence import Evidence
    from forkguard.diagnosis.logs.matches import Match
    from forkguard.diagnosis.logs.reader.quotes import Quote
    from forkguard.diagnosis.logs.signatures import Signature
    from forkguard.diagnosis.model import Finding

# The commands that an ending suggests for the next run.
WATCH_THE_RANKS = next_step(
    "forkguard run --stall-after 300 -- YOUR COMMAND    shows where each rank is"
)
RECORD_THE_DEATHS = next_step(
    "forkguard run -- YOUR COMMAND    records how each rank and child ends", unless="named records"
)


class Tier(enum.IntEnum):
    """The lowest tier that the job did not outlive explains the higher ones."""

    ORIGIN = enum.auto()  # The message says what went wrong, and where.
    DEATH = enum.auto()  # A rank died, and no other rank made it.
    TIMEOUT = enum.auto()  # Witnesses gave up waiting.
    STOPPED = enum.auto()  # The scheduler ended the job.
    LOST_PEER = enum.auto()  # Witnesses lost a connection.
    UNEXPLAINED = enum.auto()  # A rank failed in a way that a witness fails too.
    CANCELLED = enum.auto()  # Launchers also cancel a job after any failure.
    LAST_RESORT = enum.auto()  # Nothing is known but that ranks are gone.


class Culprit(NamedTuple):
    tier: Tier
    matches: Sequence[Match]  # The first few are quoted.
    ranks: Collection[int] = ()  # to blame
    conditions: Collection[str] = ()
    values: Mapping[str, str] = {}
    where: Frame | None = None


class EndingRule(NamedTuple):
    kind: str
    symptom: str  # This and the next are for docs/problems/endings.md.
    blamed: str
    signatures: Sequence[Signature]
    blame: Callable[[Evidence], Culprit | None]
    lines: Sequence[Line]  # They may use {who}, and the conditions in account.py.
    next_step: Line | None = None
    is_problem: bool = False  # If so, `explain` makes it a finding, which --fail-on counts.


class Ending(NamedTuple):
    kind: str
    advice: Advice
    ranks: tuple[int, ...]  # to blame
    witnesses: tuple[int, ...] = ()
    where: Frame | None = None
    source: str | None = None
    quotes: tuple[Quote, ...] = ()
    next_step: str = ""
    tier: Tier = Tier.ORIGIN
    problem: str | None = None  # the finding that it is, if any

    @property
    def summary(self) -> str:
        return self.advice.headline

    def is_news(self, ranks_seen: int) -> bool:
        """Whether `run` should print it. The traceback or the status of a lone process or of a
        launcher says it all, and whoever stopped a job knows that."""
        is_plain = self.kind in ("rank-exception", "rank-exited-early")
        is_alone = ranks_seen < 2 or (self.tier <= Tier.DEATH and not self.ranks)
        return self.tier is not Tier.CANCELLED and not (is_plain and is_alone)


def ending_of(finding: Finding, witnesses: Collection[int]) -> Ending:
    return Ending(
        finding.problem,
        finding.advice._replace(headline=finding.title),
        finding.ranks,
        tuple(sorted(set(witnesses) - set(finding.ranks))),
        finding.where,
        finding.source,
        problem=finding.problem,
    )
