"""A fork failed with ENOMEM."""

from __future__ import annotations

from typing import Iterator

from forkguard.catalogue import PROBLEMS
from forkguard.catalogue.terms import headline, why
from forkguard.diagnosis.logs.candidates import Candidate, LogProblem
from forkguard.diagnosis.logs.matches import Matches, conditions_of, first_place, total
from forkguard.diagnosis.logs.programs import environment, labels, tracebacks
from forkguard.diagnosis.logs.signatures import Signature

_FORK_FAILED = Signature(
    "allocate memory|ENOMEM",
    r"""(?i:fork (?:\(\))? (?:failed|error)? (?:with)? [:,(] (?:retry:)? (?:\[?errno=?12\]?,?)?)
    (?:Cannot allocate memory|ENOMEM)""",
)
_HUGE_PAGES_OFF = Signature("FI_EFA_USE_HUGE_PAGE=0", is_clue=True)

_LINES = (
    headline(PROBLEMS["fork-enomem"].title),
    why("The EFA provider takes huge pages, and a fork must copy them.", "efa"),
    why("FI_EFA_USE_HUGE_PAGE=0 is set already.", "huge-pages-off"),
)


def _find(matches: Matches) -> Iterator[Candidate]:
    if failures := matches.of(_FORK_FAILED, tracebacks.FORK_ENOMEM):
        conditions = environment.conditions(matches) | conditions_of(failures)
        if matches.has(_HUGE_PAGES_OFF):  # That is the only fix for EFA, so do not advise it.
            conditions = conditions - {"efa"} | {"huge-pages-off"}
        yield Candidate(
            "fork-enomem",
            failures,
            labels.failed_ranks(matches, failures, "exit"),
            total(failures),
            also_quoted=matches.of(environment.EFA)[:1],
            conditions=conditions,
            where=first_place(failures),
        )


PROBLEM = LogProblem(
    [_FORK_FAILED, _HUGE_PAGES_OFF],
    _find,
    _LINES,
    is_recoverable=True,
    is_fatal_when_announced=True,
)
