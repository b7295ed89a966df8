"""The kernel killed a process for want of memory, and the scheduler says so."""

from __future__ import annotations

import signal

from forkguard.catalogue.terms import fix, headline, no_help, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.kinds.loader_worker_killed import killed_workers
from forkguard.diagnosis.endings.model import RECORD_THE_DEATHS, Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.programs import outcome
from forkguard.diagnosis.logs.signatures import Signature

_OOM_KILL = Signature(
    "oom-kill|oom_kill|OOMKilled|Out Of Memory|TERM_MEMLIMIT|Killed process"
    "|running low on memory|being killed",
    r"""[1-9]\d* oom[-_]kill event | OOMKilled (?!"?:false) | TERM_MEMLIMIT
    | tasks? (?P<ranks>[\d,-]{1,2000}): Out Of Memory | ut of memory: Killed process
    | exceeded (?:virtual)? memory limit \(\d+>\d+\), being killed
    | killed due to the node running low on memory""",
    ends_launch=True,
)

_LINES = (
    headline("a worker of {who} was killed for want of host memory", "in-worker named"),
    headline("{who} {was} killed for want of host memory"),
    why("The job was over its memory limit, so one of its processes was killed."),
    why("Each worker ends up with its own copy of the dataset's Python objects.", "in-worker"),
    fix("lower num_workers or prefetch_factor, or keep the samples in an array", "in-worker"),
    fix("ask for more memory, as with sbatch --mem, or run fewer ranks on each host"),
    fix(
        "if it happens while loading, let one rank of each host load at a time", unless="in-worker"
    ),
    no_help("a smaller model on the GPU: this is the host's memory"),
)


def _blame(evidence: Evidence) -> Culprit | None:
    reports = evidence.current(_OOM_KILL)
    if not reports or evidence.survival.has_finished_after(reports[-1]):
        return None
    workers = killed_workers(evidence, signal.SIGKILL)
    killed = [d for d in evidence.deaths if outcome.exit_of(d).signal == signal.SIGKILL]
    # srun may report every task of the host, so only a single one says who was killed.
    killed.sort(key=lambda death: death.detail != "OutOfMemory")
    first = next((death.named_ranks for death in killed if death.named_ranks), ())
    ranks = evidence.writers(workers) or (first if len(first) == 1 else ())
    conditions = ["in-worker"] if workers else []
    return Culprit(Tier.ORIGIN, [*workers[:1], *killed[:1], *reports], ranks, conditions)


RULE = EndingRule(
    "oom-kill",
    '"oom_kill event", "OOMKilled"',
    "the rank that got SIGKILL, or whose worker did",
    (_OOM_KILL,),
    _blame,
    _LINES,
    RECORD_THE_DEATHS,
)
