"""A rank raised an exception of its own."""

from __future__ import annotations

from forkguard.catalogue.terms import fix, headline, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.matches import Match
from forkguard.diagnosis.logs.programs import launchers, outcome, tracebacks

_LINES = (
    headline("{who} raised {exception}"),
    why("A rank that waited for another raises this too, so it is not blamed.", "communication"),
    why("Its traceback has no rank's label.", "several", "named communication"),
    fix("fix the exception: the other ranks' errors follow from it", "witnessed", "communication"),
    fix("fix the exception", unless="witnessed communication"),
    fix("have it end every rank: srun --kill-on-bad-exit, or python -m mpi4py", "then-hung"),
    fix("read the last lines of the ranks that did not raise it", "communication several"),
)


def _first(evidence: Evidence) -> Match | None:
    """A rank that died by a signal comes before exceptions, which may be its peers' complaints."""
    raised = {evidence.writer(match): match for match in reversed(evidence.exceptions)}
    for death in evidence.deaths[:1]:
        if own := [raised[rank] for rank in death.named_ranks if rank in raised]:
            return own[0]
        how = outcome.death_type(death)
        is_clean_up = death.kind is launchers.HYDRA_DEATH and how == "kill"
        if how not in ("exit", "abort") and not is_clean_up:
            return None
    return next(iter(evidence.exceptions), None)


def _blame(evidence: Evidence) -> Culprit | None:
    if first := _first(evidence):
        same = [
            m for m in evidence.exceptions if (m.detail, m.where) == (first.detail, first.where)
        ]
        values = {"exception": first.detail}
        return Culprit(Tier.ORIGIN, same, evidence.owners(same), (), values, first.where)
    for error in evidence.standing(tracebacks.COMMUNICATION_ERROR)[:1]:
        values = {"exception": error.detail}
        return Culprit(Tier.UNEXPLAINED, [error], (), ["communication"], values, error.where)
    return None


RULE = EndingRule(
    "rank-exception",
    "a traceback",
    "the ranks that raised the first one",
    (),
    _blame,
    _LINES,
)
