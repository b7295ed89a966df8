"""Decides what ended the job. The first error in a log is often not the cause."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from forkguard.diagnosis.logs.candidates import Candidate
from forkguard.diagnosis.logs.matches import Match, Matches, Quote
from forkguard.diagnosis.logs.own.stalls import GONE
from forkguard.diagnosis.logs.problems import LOG_PROBLEMS, child_segfault, stall
from forkguard.diagnosis.logs.programs import launchers, tracebacks
from forkguard.diagnosis.logs.programs.launchers import death_type, first_deaths, job_continued
from forkguard.records.sites import Frame

_MAX_EXCEPTIONS = 64
_DEATH_SUMMARIES = {
    "abort": "SIGABRT",
    "segfault": "SIGSEGV",
    "kill": "SIGKILL, perhaps from the out-of-memory killer",
    "signal": "a signal",
    "exit": "a process that exited with an error",
}


class Ending(NamedTuple):
    problem: str | None  # None if it is none of forkguard's problems
    summary: str
    ranks: tuple[int, ...]
    where: Frame | None = None
    quote: Quote | None = None


def final_exceptions(matches: Matches) -> list[Match]:
    """Return each rank's last exception, unless that rank continued or had only lost a peer."""
    lost_a_peer = {match.rank for match in matches.of(*launchers.PEER_LOST)} - {None}
    ordered = sorted(matches.of(tracebacks.EXCEPTION), key=lambda match: match.last_line)
    return [
        match
        for rank, match in list({match.rank: match for match in ordered}.items())[:_MAX_EXCEPTIONS]
        if rank not in lost_a_peer and not job_continued(matches, [match], [rank])
    ]


def _by_exception(match: Match, ranks: Sequence[int] = ()) -> Ending:
    ranks = ranks if match.rank is None else [match.rank]
    return Ending(None, f"a Python {match.detail}", tuple(ranks), match.where, match.quote)


def _other_ending(matches: Matches) -> Ending | None:
    """Return what ended the job, supposing that none of forkguard's problems did."""
    exceptions = final_exceptions(matches)
    for death in first_deaths(matches):
        own = [m for m in exceptions if m.rank is None or m.rank in death.named_ranks]
        if own and death_type(death) == "exit":
            return _by_exception(own[-1], death.named_ranks)
        summary = _DEATH_SUMMARIES[death_type(death)]
        return Ending(None, summary, death.named_ranks, quote=death.quote)
    for match in matches.of(launchers.OOM_KILL):
        return Ending(None, "the kernel's out-of-memory killer", (), quote=match.quote)
    for match in matches.of(launchers.SCHEDULER_KILL):
        return Ending(None, "the scheduler", (), quote=match.quote)
    for match in matches.of(child_segfault.WORKER_SEGFAULT):
        if not job_continued(matches, [match], [match.rank]):
            ranks = launchers.writers(matches, [match])
            return Ending(None, "SIGSEGV in a worker", ranks, quote=match.quote)
    # An exception may have been caught. It counts if nothing follows, or a rank goes missing.
    has_missing_rank = matches.has(
        *launchers.PEER_LOST, stall.WARNING, stall.MISSING_LIST, stall.READY_LIST
    )
    for match in exceptions:
        if has_missing_rank or not job_continued(matches, [match], None):
            return _by_exception(match)
    return None


def deaths_explained(matches: Matches, candidate: Candidate) -> list[Match]:
    """Return those of the launchers' first deaths that the candidate can have caused."""
    types, ranks = LOG_PROBLEMS[candidate.problem].death_types, set(candidate.ranks)
    deaths = [death for death in first_deaths(matches) if death_type(death) in types]
    return [d for d in deaths if not (ranks and d.named_ranks) or ranks & set(d.named_ranks)]


def _fatal_problem(
    matches: Matches, fatal: list[Candidate], other: Ending | None
) -> Candidate | None:
    crashes = [candidate for candidate in fatal if candidate.problem != "stall"]
    for crash in crashes:
        if deaths_explained(matches, crash):
            return crash
    deaths = first_deaths(matches)
    has_other_cause = other and deaths and (other.where or death_type(deaths[0]) != "exit")
    if crashes and not has_other_cause:
        return crashes[0]
    for hang in (candidate for candidate in fatal if candidate.problem == "stall"):
        if other and set(other.ranks) & set(hang.ranks):
            return None
        if "shut-down" in hang.conditions or not (other and other.ranks):
            return hang
    return None


def _final_stall(matches: Matches, fatal: list[Candidate]) -> Candidate | None:
    """Return a stall that forkguard saw, if the deaths after it only ended the hanging job."""
    types = {death_type(death) for death in first_deaths(matches)}
    has_other_end = types - {"exit"} or (types and final_exceptions(matches))
    is_final = matches.has(launchers.SCHEDULER_KILL, launchers.CANCELLED) or not has_other_end
    for hang in reversed(fatal):
        if hang.finding and (is_final or hang.conditions & {"ended", "failed"}):
            return hang
    return None


def find(matches: Matches, candidates: list[Candidate]) -> Candidate | Ending | None:
    fatal = [candidate for candidate in candidates if candidate.is_fatal]
    hang = _final_stall(matches, fatal)
    if not hang:
        other = _other_ending(matches)
        return _fatal_problem(matches, fatal, other) or other
    for crash in fatal:
        if crash.problem != "stall" and set(hang.ranks) & set(crash.ranks):
            return crash
    for match in final_exceptions(matches) if hang.conditions & GONE else ():
        if match.rank in hang.ranks:
            return _by_exception(match)
    return hang
