"""A rank exited while the others still needed it: with an error status, or having finished."""

from __future__ import annotations

from forkguard._util.text import ranks_phrase
from forkguard.catalogue.terms import fix, headline, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import RECORD_THE_DEATHS, Culprit, EndingRule, Tier
from forkguard.diagnosis.endings.roster import FINISHED, UNRECORDED
from forkguard.diagnosis.logs.matches import conditions_of, ranks_named
from forkguard.diagnosis.logs.programs import outcome
from forkguard.diagnosis.logs.signatures import RANK, Signature

_NOT_FINALIZED = Signature(
    "exiting improperly|exiting without calling",
    rf"due to process rank {RANK} with PID [^\0]{{0,300}}? exiting (?:improperly|without calling)",
    is_final=True,
)

_LINES = (
    headline("{who} left the job while the others still needed it", "finished"),
    headline("{first} was the first to exit, with status {status}", "unexplained"),
    headline("{who} exited with status {status}"),
    why("It shows no error, so it most likely came to the end of its work.", "finished"),
    why("A rank that only waited for another exits so too, so it is not blamed.", "unexplained"),
    fix(
        "give every rank the same number of batches: drop_last=True, or DDP's Join",
        "finished",
        "mpi",
    ),
    fix("let every rank reach MPI_Finalize", "finished mpi"),
    fix("look for a return or an exit that only some ranks reach", "finished"),
    fix("read what that rank printed last", unless="finished"),
)


def _finished(evidence: Evidence) -> Culprit | None:
    for message in evidence.standing(_NOT_FINALIZED)[:1]:
        ranks = set(message.named_ranks) - evidence.witnesses
        if ranks:
            return Culprit(Tier.DEATH, [message], ranks, ["finished", "mpi"])
    finishes, testimony = evidence.matches.of(FINISHED), evidence.testimony
    early = {
        rank for match in finishes if "early" in match.conditions for rank in match.named_ranks
    }
    if early and not evidence.deaths:
        return Culprit(Tier.LOST_PEER, finishes, early, {"finished", *conditions_of(finishes)})
    failed = ranks_named((*evidence.deaths, *evidence.matches.of(UNRECORDED)))
    lost = evidence.lost_rank - failed
    return Culprit(Tier.LOST_PEER, testimony, lost, ["finished"]) if lost else None


def _blame(evidence: Evidence) -> Culprit | None:
    exits = [death for death in evidence.deaths if outcome.exit_of(death).status]
    first = next((death for death in exits if death.named_ranks), next(iter(exits), None))
    if not first:
        return _finished(evidence)
    ranks = set(first.named_ranks)
    values = {
        "status": str(outcome.exit_of(first).status),
        "first": ranks_phrase(ranks) if ranks else "a process",
    }
    is_lost = evidence.is_recorded and ranks and ranks == evidence.lost_rank
    if is_lost or not (evidence.may_be_witness(first) or (evidence.testimony and not ranks)):
        return Culprit(Tier.DEATH, [first], ranks, values=values)
    return _finished(evidence) or Culprit(Tier.UNEXPLAINED, [first], (), ["unexplained"], values)


RULE = EndingRule(
    "rank-exited-early",
    "an exit status, or every other rank's lost connection",
    "that rank",
    (_NOT_FINALIZED,),
    _blame,
    _LINES,
    RECORD_THE_DEATHS,
)
