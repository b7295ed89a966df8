"""A worker died, and its rank raised. The rank's line is arbitrary: a signal handler raises."""

from __future__ import annotations

import signal

from forkguard._util.text import signal_name
from forkguard.catalogue.terms import fix, headline, why
from forkguard.diagnosis.endings.evidence import CHILD_DEATH, Evidence
from forkguard.diagnosis.endings.model import RECORD_THE_DEATHS, Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.matches import Match
from forkguard.diagnosis.logs.programs import outcome, tracebacks
from forkguard.diagnosis.logs.signatures import Signature

_KILLED = Signature(
    "is killed by signal",
    r"worker \(pid \d+\) is killed by signal: (?P<detail>Killed|Aborted|Segmentation|Bus|Illegal)",
)
_TERMINATED = Signature("by signal: Terminated")
_DIED = Signature("died unexpectedly", r"Worker proc \S{1,40}? died unexpectedly")  # vLLM's

_LINES = (
    headline("a worker of {who} {died}", "named"),
    headline("a worker {died}"),
    why("It was forked at {forked_at}."),
    why("SIGKILL most often comes from the kernel, for want of host memory.", "killed"),
    why("Nothing here shows who sent it.", "killed"),
    fix("look for an oom kill in dmesg, sacct or kubectl describe pod", "killed"),
    fix("lower num_workers or prefetch_factor, or ask for more memory", "killed"),
    fix("run without workers, so that the fault shows in the rank itself", unless="killed"),
    fix("export PYTHONFAULTHANDLER=1, to see the line of a crash", unless="killed"),
)


def killed_workers(evidence: Evidence, number: int) -> list[Match]:
    return [m for m in evidence.standing(_KILLED) if outcome.exit_of(m).signal == number]


def _blame(evidence: Evidence) -> Culprit | None:
    messages = evidence.standing(_KILLED) or evidence.standing(tracebacks.WORKER_DEATH, _DIED)
    # Workers also die as their rank shuts down, or is stopped by its launcher.
    stopping = outcome.stopping_lines(evidence.matches)
    stopped = {match.rank for match in evidence.current(_TERMINATED)}
    messages = [
        match
        for match in messages
        if evidence.writer(match) not in evidence.witnesses and match.rank not in stopped
        if match.quote.line <= stopping.get(match.quote.file, match.last_line)
    ]
    if not messages:
        return None
    children = [m for m in evidence.matches.of(CHILD_DEATH) if m.rank == messages[0].rank][-1:]
    signals = [
        outcome.exit_of(m).signal
        for m in (*messages, *children)
        if m.kind in (_KILLED, CHILD_DEATH)
    ]
    values = {
        "died": f"was killed by {signal_name(signals[0])}" if signals else "exited unexpectedly",
        "forked_at": children[0].fields[0] if children else "",
    }
    conditions = ["killed"] if signals[:1] == [signal.SIGKILL] else []
    return Culprit(Tier.ORIGIN, messages, evidence.owners(messages), conditions, values)


RULE = EndingRule(
    "loader-worker-killed",
    'a worker "killed by signal"',
    "the worker's rank",
    (_KILLED, _TERMINATED, _DIED),
    _blame,
    _LINES,
    RECORD_THE_DEATHS,
)
