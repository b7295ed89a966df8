"""The scheduler lost a host. The host in Slurm's CANCELLED line is only the one that prints it."""

from __future__ import annotations

from forkguard.catalogue.terms import fix, headline, next_step, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.signatures import Signature

_FAILED_HOST = Signature(
    "Node failure on", r"Node failure on (?P<detail>[\w.-]{1,255})", keeps_spaces=True
)
_STOPPED = Signature("DUE TO NODE FAIL")

_LINES = (
    headline("the host {hosts} failed"),
    headline("one of the job's hosts failed"),
    why("The scheduler lost contact with it. That is a fault of the cluster, not of the job."),
    why("The log does not show which ranks ran there.", unless="named"),
    fix("resume from a checkpoint; with sbatch --requeue, Slurm submits the job again by itself"),
    fix("report the host to the administrators, and leave it out with sbatch --exclude={hosts}"),
)


def _blame(evidence: Evidence) -> Culprit | None:
    messages = evidence.current(_FAILED_HOST, _STOPPED)
    if not messages or evidence.survival.has_finished_after(messages[-1]):
        return None
    hosts = sorted({match.detail.partition(".")[0] for match in messages} - {""})
    ranks = {rank for host in hosts for rank in evidence.roster.hosts.get(host, ())}
    return Culprit(
        Tier.ORIGIN, messages, ranks, ["known-host"] * bool(hosts), {"hosts": ",".join(hosts[:8])}
    )


RULE = EndingRule(
    "node-failure",
    '"Node failure on"',
    "the ranks that NCCL placed on that host",
    (_FAILED_HOST, _STOPPED),
    _blame,
    _LINES,
    next_step(
        "sacct -j JOB --format=State,NodeList,FailedNode    names the host", unless="known-host"
    ),
)
