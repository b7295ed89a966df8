"""A forked child used CUDA. The catalogue has the fixes."""

from __future__ import annotations

import signal

from forkguard.catalogue.terms import fix, headline, next_step, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.kinds.loader_worker_killed import killed_workers
from forkguard.diagnosis.endings.model import Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.matches import conditions_of
from forkguard.diagnosis.logs.programs import tracebacks
from forkguard.diagnosis.logs.signatures import Signature

_REFUSED = Signature("Cannot re-initialize|in forked subprocess", r"\w{3,4} in forked subprocess")
# Alone, this has other causes. With an aborted worker, the worker has freed an inherited tensor.
_NOT_INITIALISED = Signature("CUDA error: initialization error")
_IN_VLLM = Signature("VllmWorkerProcess|/vllm/", is_clue=True)

_LINES = (
    headline("a forked child of {who} used CUDA, which its parent had started", "named"),
    headline("a forked child used CUDA, which its parent had started"),
    why("CUDA does not survive a fork. Even an import can have started it.", unless="freed"),
    why("The worker aborted as it freed a GPU tensor that it had inherited.", "freed"),
    fix("export VLLM_WORKER_MULTIPROC_METHOD=spawn", "vllm"),
)


def _blame(evidence: Evidence) -> Culprit | None:
    messages, conditions = evidence.standing(_REFUSED), set()
    errors = evidence.standing(_NOT_INITIALISED)
    if not messages and errors:
        is_in_worker = "data-loader" in conditions_of(evidence.matches.of(tracebacks.EXCEPTION))
        aborted = killed_workers(evidence, signal.SIGABRT)
        messages, conditions = aborted or errors * is_in_worker, {"freed"} if aborted else set()
    if not messages:
        return None
    file = messages[0].quote.file
    stacks = [m for m in evidence.matches.of(*tracebacks.WITH_STACK) if m.quote.file == file]
    conditions |= conditions_of(stacks) | ({"vllm"} if evidence.matches.has(_IN_VLLM) else set())
    where = None if "freed" in conditions else evidence.place_of(messages)
    quoted = [*errors[:1], *messages]
    return Culprit(Tier.ORIGIN, quoted, evidence.owners(messages), conditions, where=where)


RULE = EndingRule(
    "cuda-after-fork",
    '"Cannot re-initialize CUDA"',
    "the ranks whose child raised it",
    (_REFUSED, _NOT_INITIALISED, _IN_VLLM),
    _blame,
    _LINES,
    next_step("forkguard run -- YOUR COMMAND    names the line that started CUDA before the fork"),
    is_problem=True,
)
