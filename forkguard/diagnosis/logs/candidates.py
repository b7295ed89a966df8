"""What each module in problems/ provides, and what it makes of the matches."""

from __future__ import annotations

from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

from forkguard.catalogue import Advice
from forkguard.catalogue.terms import Line
from forkguard.diagnosis.logs.matches import Match, Matches
from forkguard.diagnosis.logs.programs import outcome
from forkguard.diagnosis.logs.signatures import Parser, Signature
from forkguard.diagnosis.model import Finding
from forkguard.records.sites import Frame

SURVIVED = "survived"  # the condition that holds if the job continued after a problem

# The commands that a finding suggests for the next run.
FIND_THE_FORK = "forkguard run -- YOUR COMMAND    names the line and the rank of the fork"
LIST_THE_FORKS = "forkguard run -v -- YOUR COMMAND    lists every fork with its line and rank"
CHECK_THE_HOST = "forkguard doctor    shows the libraries and variables that the job would get"


class Candidate(NamedTuple):
    """One occurrence of a problem, which may or may not be what ended the job."""

    problem: str
    matches: Sequence[Match]
    ranks: tuple[int, ...]  # to blame
    total: int
    is_fatal: bool = True  # It ends or hangs a process, unless the job is seen to continue.
    is_error: bool = True
    is_secondary: bool = False  # It follows from another failure, if the log shows one.
    also_quoted: Sequence[Match] = ()
    conditions: frozenset[str] = frozenset()
    values: Mapping[str, str] = {}
    where: Frame | None = None
    next_step: str = FIND_THE_FORK
    variant: str = ""  # A condition whose lines replace the problem's usual ones.
    printed: Advice | None = None  # forkguard's message, which replaces the catalogue's lines
    finding: Finding | None = None  # of a stall that forkguard reported, which is worded already


def _same_ranks_continued(matches: Matches, candidate: Candidate) -> bool:
    return outcome.job_continued(matches, candidate.matches, candidate.ranks)


class LogProblem(NamedTuple):
    signatures: Sequence[Signature | Parser] = ()
    find: Callable[[Matches], Iterable[Candidate]] = lambda _: ()
    lines: Sequence[Line] = ()  # They go before the problem's lines in the catalogue.
    was_survived: Callable[[Matches, Candidate], bool] = _same_ranks_continued
    is_recoverable: bool = False  # If the job survives it, it is only a warning.
    death_types: Sequence[str] = ("exit", "abort")  # of the first deaths that it can explain
    is_fatal_when_announced: bool = False  # A fork that forkguard only reports then ends the job.
    notes: Mapping[Signature, str] = {}  # for messages that deserve a note, and no finding
