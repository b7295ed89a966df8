"""A gloo call timed out. Only a monitored barrier names the rank that it waited for."""

from __future__ import annotations

from forkguard.catalogue.terms import fix, headline, no_help, why
from forkguard.diagnosis.endings.comparison import difference
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import WATCH_THE_RANKS, Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.programs import tracebacks
from forkguard.diagnosis.logs.signatures import Signature
from forkguard.records.calls import Call

_TIMEOUT = Signature(
    "Timed out waiting |timeout caused pair|reached monitoredBarrier",
    r"""Timed out waiting \d+ms for (?:recv|send) operation
    | Application timeout caused pair closure | successfully reached monitoredBarrier""",
    from_each_rank="Timed out waiting ",
    is_witness=True,
)
_ABSENT = Signature(
    "failed to pass monitoredBarrier",
    r"Ranks? (?P<ranks>[\d,]{1,9000}) failed to pass monitoredBarrier",
    is_witness=True,
)

_LINES = (
    headline("{who} was in another call, and the others timed out in gloo", "elsewhere named"),
    headline("{who} never reached a gloo collective, which timed out", "named"),
    headline("a gloo collective timed out, and nothing shows for which rank"),
    why("The monitored barrier names it.", "reported"),
    why("It is the only rank that reports no timeout or lost connection.", "silent"),
    why("Every rank was waiting: {sides}."),
    fix("look for a collective that only some ranks call", "elsewhere"),
    fix(
        "look at what that rank did last: a slow save or load, a hung worker", "named", "elsewhere"
    ),
    fix("export TORCH_DISTRIBUTED_DEBUG=DETAIL, so that torch names the rank", unless="named"),
    no_help("a longer timeout, unless a rank is only slow"),
)


def _elsewhere(evidence: Evidence) -> Culprit | None:
    """If every rank was waiting, the tracebacks show in which calls."""
    errors = {evidence.writer(m): m for m in evidence.standing(tracebacks.COMMUNICATION_ERROR)}
    calls = {
        rank: Call(
            match.fields[0].replace("_engine_run_", ""), group=1, number=1, where=match.where
        )
        for rank, match in errors.items()
        if rank is not None
    }
    found = None if evidence.roster.others(calls) else difference(calls, evidence.roster.size)
    if not found:
        return None
    odd = [errors[rank] for rank in sorted(found.ranks)]
    quoted, where = [*odd[:1], *evidence.standing(_TIMEOUT)], odd[0].where if odd else None
    return Culprit(Tier.TIMEOUT, quoted, found.ranks, ["elsewhere"], {"sides": found.text}, where)


def _blame(evidence: Evidence) -> Culprit | None:
    timeouts, reports = evidence.standing(_TIMEOUT), evidence.standing(_ABSENT)
    if not (timeouts or reports):
        return None
    # The barrier counts inside its group. In the whole job's, most ranks report something.
    named = {r for m in reports if evidence.writer(m) in (0, None) for r in m.named_ranks}
    waiters = evidence.writers(timeouts)
    is_subgroup = 2 * len(named | evidence.witnesses) < (evidence.roster.stated_size or 0)
    if named and not (named & waiters or is_subgroup):
        return Culprit(Tier.TIMEOUT, reports, named, ["reported"])
    if silent := evidence.silent_rank:
        return Culprit(Tier.TIMEOUT, timeouts or reports, silent, ["silent"])
    return _elsewhere(evidence) or Culprit(Tier.TIMEOUT, timeouts or reports)


RULE = EndingRule(
    "gloo-timeout",
    '"Timed out waiting", "failed to pass monitoredBarrier"',
    "the named rank, the one silent rank, or the odd one out",
    (_TIMEOUT, _ABSENT),
    _blame,
    _LINES,
    WATCH_THE_RANKS,
    is_problem=True,
)
