"""A DataLoader's workers ran out of shared memory."""

from __future__ import annotations

from forkguard.catalogue.terms import fix, headline, no_help, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.signatures import Signature

_NO_ROOM = Signature(
    "shared memory(shm)|unable to write to file|signal: Bus error|bus error encountered",
    r"""unable to (?:allocate shared memory\(shm\) for|write to) file </torch_
    | DataLoader worker \(pid \d+\) is killed by signal: Bus error
    | Unexpected bus error encountered in worker""",
)

_LINES = (
    headline("a DataLoader worker of {who} ran out of shared memory", "named"),
    headline("a DataLoader worker ran out of shared memory"),
    why("Workers pass each batch through /dev/shm, which has only 64 MiB in a default container."),
    why("The ranks of a host share it, so the one that failed need not have filled it."),
    fix("docker run --shm-size=8g; in Kubernetes, an emptyDir with medium: Memory on /dev/shm"),
    fix("or lower num_workers, prefetch_factor or the batch size"),
    no_help("another start method: spawned workers use /dev/shm too"),
)


def _blame(evidence: Evidence) -> Culprit | None:
    messages = evidence.standing(_NO_ROOM)
    return Culprit(Tier.ORIGIN, messages, evidence.owners(messages)) if messages else None


RULE = EndingRule(
    "loader-shm",
    'a worker\'s "Bus error", or "shared memory(shm)"',
    "the worker's rank",
    (_NO_ROOM,),
    _blame,
    _LINES,
    is_problem=True,
)
