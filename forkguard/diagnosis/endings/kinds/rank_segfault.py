"""A rank crashed: by SIGSEGV, or by another signal that a fault raises."""

from __future__ import annotations

import signal

from forkguard._util.text import ranks_phrase, signal_name
from forkguard.catalogue.terms import fix, headline, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import RECORD_THE_DEATHS, Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.matches import Match, conditions_of
from forkguard.diagnosis.logs.programs import launchers, outcome, tracebacks
from forkguard.diagnosis.logs.signatures import Signature

# The handlers of UCX, Open MPI and the Fortran runtimes.
_CAUGHT = Signature(
    "Caught signal |] Signal: |forrtl: severe|Program received signal",
    r"""(?:Caught signal \d{1,2} \( | \] Signal: | severe \(174\): | Program received signal)
    (?P<detail>Segmentation|Bus|Illegal|Floating|SIGSEGV|SIGBUS|SIGFPE)""",
    is_final=True,
)
_ABORT_REASON = Signature(
    "Assertion |double free|corrupted |free(): |malloc(): |stack smashing|CUDA error|bad_alloc",
    r"""Assertion [^\0]{0,200}? failed | double free or corruption | corrupted (?:size|double|top)
    | (?:free|malloc)\(\): | stack smashing detected
    | (?:what\(\)|with exception): (?:(?P<detail>CUDA) error|std::bad_alloc)""",
    is_clue=True,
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
_MOST_REASONS = 16

_LINES = (
    headline("{first} was the first to die, by {signal}, and nothing shows why", "unexplained"),
    headline("{who} crashed with {signal}"),
    why("A rank that only waited or lost a peer aborts too, so it is not blamed.", "unexplained"),
    why("This is a fault in native code, not a lack of memory.", unless="aborted"),
    fix("export CUDA_LAUNCH_BLOCKING=1, to see the line whose kernel fails", "cuda"),
    fix("read what that rank printed last: a library that aborts says why", "aborted", "cuda"),
    fix(
        "export PYTHONFAULTHANDLER=1, to see the Python line next time",
        unless="has-line native cuda",
    ),
    fix("run with ulimit -c unlimited, and open the core file in gdb", unless="cuda"),
)


def _number(match: Match) -> int:
    """Python aborts after any fatal error that is no signal."""
    is_fatal_error = match.kind is tracebacks.FATAL_DUMP
    return outcome.exit_of(match).signal or (signal.SIGABRT if is_fatal_error else 0)


def _is_certain(evidence: Evidence, crash: Match, reasons: list[Match]) -> bool:
    if not evidence.may_be_witness(crash):
        return True
    # An abort with its reason is a rank's own, if that reason can only be this rank's.
    ranks = {*crash.named_ranks} or evidence.writers([crash])
    if writers := evidence.writers(reasons[:_MOST_REASONS]):
        return bool(ranks & writers)
    is_first = crash in evidence.deaths[:1] and not evidence.has_timeout
    return bool(reasons and is_first) or bool(ranks and ranks == evidence.lost_rank)


def _blame(evidence: Evidence) -> Culprit | None:
    own = evidence.standing(tracebacks.FATAL_DUMP, _CAUGHT)
    own = [match for match in own if evidence.writer(match) not in evidence.witnesses]
    # Other ranks may crash later, over the lost peer. The launcher knows which came first.
    crashes = [match for match in (*evidence.deaths, *own) if _number(match) in _FAULTS]
    reasons = evidence.standing(_ABORT_REASON)
    certain = [match for match in crashes if _is_certain(evidence, match, reasons)]
    if not crashes:
        return None
    first = (certain or crashes)[0]
    same = [match for match in certain or crashes if _number(match) == _number(first)]
    each = (
        {*match.named_ranks} or evidence.writers([] if match.kind in launchers.DEATHS else [match])
        for match in same
    )
    ranks = next(filter(None, each), set())
    dumps = [m for m in own if m.where and evidence.writer(m) in (None, *ranks)][:1]
    is_abort = _number(first) == signal.SIGABRT
    conditions = {*conditions_of([first]), *["aborted"] * is_abort, *["has-line"] * len(dumps)}
    values = {
        "signal": signal_name(_number(first)),
        "first": ranks_phrase(ranks) if ranks else "a process",
    }
    if not certain:
        return Culprit(Tier.UNEXPLAINED, [first], (), conditions | {"unexplained"}, values)
    reasons = reasons if is_abort else []
    conditions |= {"cuda" for reason in reasons if reason.detail}
    quoted = [*reasons[:1], *dumps, first]
    return Culprit(Tier.DEATH, quoted, ranks, conditions, values, dumps[0].where if dumps else None)


RULE = EndingRule(
    "rank-segfault",
    "SIGSEGV, SIGBUS or SIGABRT",
    "the first rank that crashed",
    (_CAUGHT, _ABORT_REASON),
    _blame,
    _LINES,
    RECORD_THE_DEATHS,
)
