"""gRPC aborted a process at a fork. Its line on skipping the fork handlers is harmless alone."""

from __future__ import annotations

from forkguard.catalogue.terms import fix, headline, next_step, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.candidates import FIND_THE_FORK
from forkguard.diagnosis.logs.signatures import Signature

_IN_HANDLER = Signature("is_forking_", r"Check failed: [^\0]{0,40}? is_forking_", is_final=True)
_IN_CHILD = Signature("waitp->cond", "Check w->waitp->cond == nullptr failed")

_LINES = (
    headline("gRPC aborted {who} at a fork", "in-handler"),
    headline("gRPC aborted a forked child"),
    why("Two threads forked at once, which gRPC's fork handler does not allow.", "in-handler"),
    why("The child used a lock on which a thread of its parent was waiting.", unless="in-handler"),
    fix("if no child uses gRPC, export GRPC_ENABLE_FORK_SUPPORT=0", "in-handler"),
    fix('start workers from multiprocessing.get_context("spawn"), or before the first channel'),
)


def _blame(evidence: Evidence) -> Culprit | None:
    in_handler = evidence.standing(_IN_HANDLER)
    messages = in_handler or evidence.standing(_IN_CHILD)
    if not messages:
        return None
    ranks = evidence.owners(messages, "abort" if in_handler else "exit")
    conditions = ["in-handler"] if in_handler else []
    return Culprit(Tier.ORIGIN, messages, ranks, conditions, where=evidence.place_of(messages))


RULE = EndingRule(
    "grpc-fork",
    '"Check failed" with `is_forking_`',
    "the rank that aborted",
    (_IN_HANDLER, _IN_CHILD),
    _blame,
    _LINES,
    next_step(FIND_THE_FORK),
    is_problem=True,
)
