"""A signal that the launcher did not send killed a rank."""

from __future__ import annotations

import signal

from forkguard._util.text import signal_name
from forkguard.catalogue.terms import fix, headline, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import RECORD_THE_DEATHS, Culprit, EndingRule, Tier
from forkguard.diagnosis.endings.roster import UNRECORDED
from forkguard.diagnosis.logs.matches import ranks_named
from forkguard.diagnosis.logs.programs import launchers, outcome

_LINES = (
    headline("{who} ended without a record, as by a signal", "unrecorded named"),
    headline("ranks ended without a record, as by a signal", "unrecorded"),
    headline("{who} ended first, and the launcher killed the others", "no-block named"),
    headline("{who} {was} killed by {signal}"),
    why("SIGKILL most often comes from the kernel, for want of host memory.", "sigkill"),
    why("Nothing here shows who sent it.", unless="unrecorded"),
    why("The launcher kills the others after the first, so none is named.", "unrecorded", "named"),
    fix("look for an oom kill in dmesg, sacct or kubectl describe pod", "sigkill"),
    fix("read the launcher's last lines: it names the signal", "unrecorded"),
)


def _blame(evidence: Evidence) -> Culprit | None:
    killed = [death for death in evidence.deaths if outcome.death_type(death) in ("kill", "signal")]
    if killed:
        first = next((death for death in killed if death.named_ranks), killed[0])
        number = outcome.exit_of(first).signal
        conditions = ["sigkill"] if number == signal.SIGKILL else []
        # A launcher kills a rank that ignores SIGTERM, as a hung one may.
        tier = Tier.UNEXPLAINED if evidence.has_timeout and not first.named_ranks else Tier.DEATH
        return Culprit(
            tier, [first], first.named_ranks, conditions, {"signal": signal_name(number)}
        )
    if blocks := evidence.standing(launchers.HYDRA_DEATH)[1:]:
        # Intel MPI lists each rank that it has killed. The one that died first may have no block.
        listed = ranks_named(evidence.current(launchers.HYDRA_DEATH))
        lost = evidence.roster.only_other(listed)
        return Culprit(
            Tier.UNEXPLAINED, blocks, lost, ["sigkill", "no-block"], {"signal": "SIGKILL"}
        )
    gone = evidence.matches.of(UNRECORDED)
    ranks = ranks_named(gone) - evidence.witnesses
    if not ranks:
        return None
    # It is the only one that did not exit by itself, and no rank was waiting for it.
    is_alone = len(ranks) == 1 and not (
        evidence.has_timeout or evidence.deaths or evidence.is_stopped
    )
    if is_alone:
        return Culprit(Tier.LOST_PEER, gone, ranks, ["unrecorded"])
    return Culprit(Tier.LAST_RESORT, gone, (), ["unrecorded"])


RULE = EndingRule(
    "rank-killed",
    "SIGKILL, or status 137",
    "that rank, unless the launcher killed it",
    (),
    _blame,
    _LINES,
    RECORD_THE_DEATHS,
)
