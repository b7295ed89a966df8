"""A rank crashed: by SIGSEGV, or by another signal that a fault raises."""

from __future__ import annotations

import signal

from forkguard._util.text import ranks_phrase, signal_name
from forkguard.catalogue.terms import fix, headline, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import RECORD_THE_DEATHS, Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.matches import Match, conditions_of
from forkguard.diagnosis.logs.programs import launchers, tracebacks
from forkguard.diagnosis.logs.signatures import Signature

# The handlers of Open MPI and of UCX.
_CAUGHT = Signature(
    "Caught signal |] Signal: ",
    r"(?:Caught signal \d{1,2} \(|\] Signal:) (?P<detail>Segmentation|Bus|Illegal|Floating)",
    is_final=True,
)
_FAULTS = (
    signal.SIGSEGV,
    signal.SIGBUS,
    signal.SIGILL,
    signal.SIGFPE,
    signal.SIGTRAP,
    signal.SIGSYS,
    signal.SIGABRT,
)

_LINES = (
    headline("{first} was the first to die, by {signal}, and nothing shows why", "unexplained"),
    headline("{who} crashed with {signal}"),
    why("A watchdog also aborts a rank that only waited, so it is not blamed.", "unexplained"),
    why("This is a fault in native code, not a lack of memory.", unless="aborted"),
    fix("read what that rank printed last: a library that aborts says why", "aborted"),
    fix("export PYTHONFAULTHANDLER=1, to see the Python line next time", unless="has-line native"),
    fix("run with ulimit -c unlimited, and open the core file in gdb"),
)


def _number(match: Match) -> int:
    return launchers.exit_of(match).signal


def _blame(evidence: Evidence) -> Culprit | None:
    own = evidence.standing(tracebacks.FATAL_DUMP, _CAUGHT)
    own = [match for match in own if evidence.writer(match) not in evidence.witnesses]
    crashes = [match for match in (*own, *evidence.deaths) if _number(match) in _FAULTS]
    certain = [match for match in crashes if not evidence.may_be_witness(match)]
    if not crashes:
        return None
    first = (certain or crashes)[0]
    same = [match for match in certain or crashes if _number(match) == _number(first)]
    # Other ranks may crash later, over the lost peer. The launcher knows which came first.
    reported = next((match for match in same if match.named_ranks), None)
    ranks = (
        set(reported.named_ranks)
        if reported
        else evidence.writers(same[:1] if first in own else [])
    )
    dumps = [m for m in same if m.where and evidence.writer(m) in (None, *ranks)]
    conditions = {"aborted"} if _number(first) == signal.SIGABRT else set()
    conditions |= conditions_of([first]) | ({"has-line"} if dumps else set())
    values = {
        "signal": signal_name(_number(first)),
        "first": ranks_phrase(ranks) if ranks else "a process",
    }
    quoted = [*dumps[:1], reported or first]
    if certain or (ranks and ranks == evidence.lost_rank()):
        return Culprit(
            Tier.DEATH, quoted, ranks, conditions, values, dumps[0].where if dumps else None
        )
    return Culprit(Tier.UNEXPLAINED, quoted, (), conditions | {"unexplained"}, values)


RULE = EndingRule(
    "rank-segfault",
    "SIGSEGV, SIGBUS or SIGABRT",
    "the first rank that crashed",
    (_CAUGHT,),
    _blame,
    _LINES,
    RECORD_THE_DEATHS,
)
