"""Somebody stopped the job: a user, a scheduler or a wrapper such as timeout."""

from __future__ import annotations

from forkguard._util.text import ranks_phrase
from forkguard.catalogue.terms import fix, headline, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.programs import launchers
from forkguard.diagnosis.logs.signatures import Signature

_SIGNALLED = Signature(
    "death signal, shutting|SignalException|KeyboardInterrupt",
    r"(?m)death signal, shutting down|SignalException: Process|^KeyboardInterrupt\s*$",
    keeps_spaces=True,
)

_LINES = (
    headline("the scheduler preempted the job", "preempted"),
    headline("{first} got SIGTERM, and not from its launcher", "unasked"),
    headline("the job was stopped from outside"),
    why("A scheduler sends that to every rank at once, so it is not blamed.", "unasked"),
    why("No rank is known to have failed before that."),
    fix("save checkpoints, and submit with --requeue", "preempted"),
    fix(
        "if nobody cancelled it, ask the scheduler why, and read the other hosts' logs",
        unless="preempted",
    ),
)


def _blame(evidence: Evidence) -> Culprit | None:
    if messages := evidence.current(launchers.PREEMPTION):
        return Culprit(Tier.STOPPED, messages[:1], (), ["preempted"])
    messages = evidence.standing(launchers.SLURM_CANCELLED, _SIGNALLED)
    if evidence.survival.has_finished:  # A script may cancel a helper step as it ends.
        return None
    unasked = [stop for stop in evidence.stops if "unasked" in stop.conditions]
    if unasked and not messages:
        values = {"first": ranks_phrase(unasked[0].named_ranks)}
        return Culprit(Tier.UNEXPLAINED, unasked[:1], (), ["unasked"], values)
    messages = messages or evidence.stops
    return Culprit(Tier.CANCELLED, messages[:1]) if messages else None


RULE = EndingRule(
    "cancelled", "SIGTERM, Ctrl-C or a preemption", "none", (_SIGNALLED,), _blame, _LINES
)
