"""account(): from the evidence to one worded ending."""

from __future__ import annotations

from typing import Iterator

from forkguard._util.text import ranks_phrase
from forkguard.catalogue import advise
from forkguard.catalogue.terms import next_step, no_help, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.kinds import RULES
from forkguard.diagnosis.endings.model import Culprit, Ending, EndingRule, Tier
from forkguard.diagnosis.endings.roster import UNRECORDED
from forkguard.diagnosis.logs.matches import ranks_named
from forkguard.diagnosis.logs.programs import launchers

_MOST_QUOTES = 3
_READ_THE_LOG = next_step(
    "forkguard explain LOG    reads the job's output, which the records do not hold",
    "records several",
    "named",
)

_SHARED_LINES = (
    why("Not to blame: {witnesses}, which only waited for another rank or lost it."),
    why("torchrun's root cause, {root_cause}, is only the first that it saw exit."),
    why("Only {lone_witness} reports it, so it may also have made a call that no other did."),
    why("No timeout from {suspects}: the launcher may have ended them first, or logs are missing."),
    why("No record shows how {unrecorded} ended: by a signal, under a parent that is not guarded."),
    why("The rest of the job then hung until its time limit.", "then-hung"),
    no_help("a longer time limit: the job had stopped long before it", "then-hung"),
)


def _culprits(evidence: Evidence) -> Iterator[tuple[EndingRule, Culprit]]:
    for rule in RULES:
        if culprit := rule.blame(evidence):
            yield rule, culprit


def _shared_values(evidence: Evidence, culprit: Culprit, witnesses: set[int]) -> dict[str, str]:
    blamed = set(culprit.ranks)
    named = {
        kind: ranks_named(evidence.current(kind)) for kind in (launchers.ROOT_CAUSE, UNRECORDED)
    }
    is_open = evidence.is_complete and witnesses and not blamed and culprit.tier is Tier.TIMEOUT
    suspects = evidence.roster.others(witnesses | named[UNRECORDED]) if is_open else set()
    cleared = witnesses if blamed or evidence.roster.others(witnesses) else set()
    groups = {
        "lone_witness" if is_open and len(witnesses) == 1 else "witnesses": cleared,
        "root_cause": set(sorted(named[launchers.ROOT_CAUSE] & witnesses)[:1]),
        "suspects": suspects if len(suspects) > 1 else set(),
        "unrecorded": named[UNRECORDED] - witnesses,
    }
    values = {name: ranks_phrase(ranks) for name, ranks in groups.items() if ranks}
    who = ranks_phrase(blamed) if blamed else "a process"
    return {**values, "who": who, "was": "were" if len(blamed) > 1 else "was"}


def account(evidence: Evidence) -> Ending | None:
    chosen = min(_culprits(evidence), key=lambda pair: pair[1].tier, default=None)
    if not chosen:
        return None
    rule, culprit = chosen
    witnesses = evidence.witnesses - set(culprit.ranks)
    holds = {
        "named": culprit.ranks,
        "witnessed": witnesses,
        "several": evidence.roster.size > 1,
        "records": evidence.is_recorded,
        "then-hung": culprit.tier <= Tier.DEATH and evidence.current(launchers.TIME_LIMIT),
    }
    conditions = {*culprit.conditions, *(name for name in holds if holds[name])}
    values = {**_shared_values(evidence, culprit, witnesses), **culprit.values}
    steps = (step for step in (rule.next_step, _READ_THE_LOG) if step)
    quotes = list(dict.fromkeys(match.quote for match in culprit.matches))[:_MOST_QUOTES]
    return Ending(
        rule.kind,
        advise(rule.kind, conditions, values, (*rule.lines, *_SHARED_LINES)),
        tuple(sorted(culprit.ranks)),
        tuple(sorted(witnesses)),
        culprit.where,
        quotes=() if evidence.is_recorded else tuple(sorted(quotes)),
        next_step=next((step.text for step in steps if step.holds_under(conditions)), ""),
        tier=culprit.tier,
        problem=rule.kind if rule.is_problem and not evidence.is_recorded else None,
    )
