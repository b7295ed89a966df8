"""Ranks lost a peer, and nothing shows what became of it. `explain` words this as a problem."""

from __future__ import annotations

from forkguard.catalogue.terms import fix, headline, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import RECORD_THE_DEATHS, Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.matches import ranks_named
from forkguard.diagnosis.logs.programs import launchers

_LINES = (
    headline("ranks lost contact with a peer"),
    why("Another process went away. It may have crashed, been killed, or finished early."),
    fix("read the last lines of the other ranks, and dmesg on their hosts"),
)


def _blame(evidence: Evidence) -> Culprit | None:
    messages = evidence.standing(*launchers.PEER_LOST)
    named = ranks_named(messages) - evidence.witnesses
    return Culprit(Tier.LOST_PEER, messages, named) if messages else None


RULE = EndingRule(
    "mpi-peer-lost",
    '"Connection closed by peer" alone',
    "a rank that the message names",
    (),
    _blame,
    _LINES,
    RECORD_THE_DEATHS,
    is_problem=True,
)
