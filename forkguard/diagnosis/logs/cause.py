"""Decides between the problems that a log shows and the account of its ending."""

from __future__ import annotations

from forkguard.catalogue.threads import DEADLOCK
from forkguard.diagnosis.endings.account import account
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import Ending, Tier
from forkguard.diagnosis.logs.candidates import Candidate
from forkguard.diagnosis.logs.matches import Match, Matches
from forkguard.diagnosis.logs.own.messages import RUN_ENDING
from forkguard.diagnosis.logs.own.stalls import GONE
from forkguard.diagnosis.logs.problems import LOG_PROBLEMS
from forkguard.diagnosis.logs.programs import launchers
from forkguard.diagnosis.logs.programs.outcome import death_type, first_deaths


def deaths_explained(matches: Matches, candidate: Candidate) -> list[Match]:
    """Return those of the launchers' first deaths that the candidate can have caused."""
    types, ranks = LOG_PROBLEMS[candidate.problem].death_types, set(candidate.ranks)
    deaths = [death for death in first_deaths(matches) if death_type(death) in types]
    return [d for d in deaths if not (ranks and d.named_ranks) or ranks & set(d.named_ranks)]


def _fatal_problem(
    matches: Matches, fatal: list[Candidate], origin: Ending | None
) -> Candidate | None:
    crashes = [candidate for candidate in fatal if candidate.problem != "stall"]
    for crash in crashes:
        if deaths_explained(matches, crash):
            return crash
    is_bare_exit = origin and origin.kind == "rank-exited-early"
    if crashes and not (origin and first_deaths(matches) and not is_bare_exit):
        return crashes[0]
    for hang in (candidate for candidate in fatal if candidate.problem == "stall"):
        if origin and set(origin.ranks) & set(hang.ranks):
            return None
        if "shut-down" in hang.conditions or not (origin and origin.ranks):
            return hang
    return None


def _final_stall(evidence: Evidence, fatal: list[Candidate]) -> Candidate | None:
    """Return a stall that forkguard saw, if the deaths after it only ended the hanging job."""
    matches = evidence.matches
    types = {death_type(death) for death in first_deaths(matches)}
    has_other_end = types - {"exit"} or (types and evidence.exceptions)
    is_final = matches.has(*launchers.SCHEDULER_KILLS, *launchers.CANCELLED) or not has_other_end
    for hang in reversed(fatal):
        if hang.finding and (is_final or hang.conditions & {"ended", "failed"}):
            return hang
    return None


def _same_problem(candidates: list[Candidate], ending: Ending) -> Candidate | None:
    """forkguard's own message knows more than the log. A deadlock that it saw explains a hang."""
    problems = (ending.kind, DEADLOCK) if ending.tier > Tier.DEATH else (ending.kind,)
    return next((c for c in candidates if c.problem in problems and c.is_error), None)


def _account(evidence: Evidence) -> Ending | None:
    """The account that `run` printed rests on the records, so it fills the log's gaps."""
    ending = account(evidence)
    for match in evidence.current(RUN_ENDING)[-1:]:
        assert match.advice
        is_gap = not ending or (
            match.named_ranks
            and not ending.ranks
            and (ending.kind == match.detail or ending.tier > Tier.STOPPED)
        )
        if is_gap:
            printed = Ending(match.detail, match.advice, match.named_ranks, where=match.where)
            problem = ending.problem if ending and ending.kind == match.detail else None
            witnesses = tuple(sorted(evidence.witnesses - set(printed.ranks)))
            return printed._replace(witnesses=witnesses, quotes=(match.quote,), problem=problem)
    return ending


def find(evidence: Evidence, candidates: list[Candidate]) -> Candidate | Ending | None:
    fatal = [candidate for candidate in candidates if candidate.is_fatal]
    ending, hang = _account(evidence), _final_stall(evidence, fatal)
    origin = ending if ending and ending.tier <= Tier.DEATH else None
    if not hang:
        problem = _fatal_problem(evidence.matches, fatal, origin)
        return problem or (ending and _same_problem(candidates, ending)) or ending
    for crash in fatal:
        if crash.problem != "stall" and set(hang.ranks) & set(crash.ranks):
            return crash
    is_why_gone = origin and origin.tier is Tier.ORIGIN and set(origin.ranks) & set(hang.ranks)
    return origin if is_why_gone and hang.conditions & GONE else hang
