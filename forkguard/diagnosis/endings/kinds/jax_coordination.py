"""JAX's coordination service ended the job. It lists the tasks that it missed."""

from __future__ import annotations

import re

from forkguard.catalogue.terms import fix, headline, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import WATCH_THE_RANKS, Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.matches import Match
from forkguard.diagnosis.logs.signatures import RANK, Signature

_TASK = r"(?:/job:\w+/replica:\d+/task:)?\d{1,7}"
_TASKS = rf"\s*(?P<detail>(?:{_TASK}[ \t]*(?:\n|\\n)\s*){{1,4096}})"
# A task that fails early waits at the Shutdown barrier, so that barrier lists the innocent.
_LISTED = Signature(
    "Barrier timed out|stopped sending heartbeats",
    r"(?:Barrier timed out\.\s+(?:Id|Barrier_id):\s+(?!\S*Shutdown)[^\0]{0,600}?"
    rf"imed out task names:|stopped sending heartbeats\):){_TASKS}",
    keeps_spaces=True,
)
_SILENT_TASK = Signature("heartbeat timeout", rf"/task:{RANK} heartbeat timeout")
_FATAL = Signature(
    "Barrier timed out|stopped sending heartbeats|JAX distributed service|to coordination service",
    """Barrier timed out | stopped sending heartbeats | JAX distributed service detected
    | Failed to send RPC to coordination service""",
    is_witness=True,
)

_LINES = (
    headline("{who} stopped sending heartbeats to JAX's coordinator", "named heartbeat"),
    headline("{who} never reached a barrier of JAX's coordinator", "named"),
    headline("JAX's coordinator ended the job, and does not say for which process"),
    why(
        "The coordinator lists it. A late process prints the same error as those that waited.",
        "named",
    ),
    fix("look for a crash, an oom kill or a preemption on that process's host", "named heartbeat"),
    fix(
        "look at what that process did last: a slow compile, restore or save", "named", "heartbeat"
    ),
    fix("read the log of process 0, which runs the coordinator", unless="named"),
)


def _tasks(evidence: Evidence, match: Match) -> set[int]:
    tasks = [int(number) for number in re.findall(r"(\d+)[ \t]*(?:\n|\\n)", match.detail)]
    return {task for task in (*match.named_ranks, *tasks) if evidence.is_whole(match, task)}


def _blame(evidence: Evidence) -> Culprit | None:
    messages, lists = evidence.standing(_FATAL), evidence.standing(_LISTED, _SILENT_TASK)[:1]
    if not (messages or lists):
        return None
    ranks = {task for match in lists for task in _tasks(evidence, match)}
    conditions = ["heartbeat" for match in lists if "heartbeat" in match.quote.text]
    return Culprit(Tier.TIMEOUT, lists or messages, ranks, conditions)


RULE = EndingRule(
    "jax-coordination",
    '"Barrier timed out", "stopped sending heartbeats"',
    "the listed tasks",
    (_LISTED, _SILENT_TASK, _FATAL),
    _blame,
    _LINES,
    WATCH_THE_RANKS,
    is_problem=True,
)
