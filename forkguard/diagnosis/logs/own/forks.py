"""The forks and restarts that forkguard reported in the job."""

from __future__ import annotations

from typing import Iterator

from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.logs.candidates import Candidate
from forkguard.diagnosis.logs.matches import (
    Match,
    Matches,
    conditions_of,
    from_same_rank,
    ranks_named,
    total,
)
from forkguard.diagnosis.logs.own.messages import FORK_MESSAGE, FORK_SUMMARY
from forkguard.diagnosis.logs.problems import LOG_PROBLEMS
from forkguard.diagnosis.logs.programs import tracebacks

_NEXT_STEP = "forkguard report -v    shows the stacks that this run recorded"


def _candidate(matches: Matches, messages: list[Match]) -> Candidate:
    problem, where, words = messages[0].detail, messages[0].where, messages[0].conditions
    summaries = [m for m in matches.of(FORK_SUMMARY) if (m.detail, m.where) == (problem, where)]
    # The summary has seen every rank, so it knows for example that all restarted together.
    is_harmless = bool(summaries) and all("warning" in match.conditions for match in summaries)
    conditions = words or conditions_of(summaries[:1])
    is_error = not (is_harmless or conditions & {"cured", "undecided"})

    advices = [match.advice for match in (*messages, *summaries) if match.advice]
    printed = next((advice for advice in advices if advice.fixes), advices[0])
    # A rank's headline is a prediction ("will abort"), so the summary's title reads better here.
    title = advices[-1 if is_harmless or not words else 0].headline

    refusals = matches.of(tracebacks.REFUSAL) if "refused" in conditions else []
    refusals = from_same_rank(refusals, messages) or [m for m in refusals if m.rank is None]
    if "refused" in conditions:
        is_fatal = bool(refusals)  # Without a traceback, the job caught the error.
    else:
        is_certain = LOG_PROBLEMS[problem].is_fatal_when_announced and "assumed" not in conditions
        is_fatal = is_error and (is_certain or bool(conditions & {"aborted", "crashed"}))
    return Candidate(
        problem,
        messages,
        tuple(sorted(ranks_named(messages))),
        total(messages),
        is_fatal,
        is_error,
        also_quoted=refusals[:1],
        conditions=conditions | {"guarded"},
        where=where,
        next_step=_NEXT_STEP,
        printed=printed._replace(headline=title),
    )


def find(matches: Matches) -> Iterator[Candidate]:
    messages = matches.of(FORK_MESSAGE)
    # The summary repeats the ranks' messages, but may be all that was kept.
    reported = {match.detail for match in messages}
    messages += [match for match in matches.of(FORK_SUMMARY) if match.detail not in reported]
    groups = group_by(messages, lambda match: (match.detail, match.where, match.conditions))
    return (_candidate(matches, group) for group in groups.values())


def merge(candidates: list[Candidate], other: Candidate) -> list[Candidate]:
    """Add `other`. If forkguard reported the same fork, keep that report, which knows more."""
    for index, ours in enumerate(candidates):
        has_forked = ours.printed and not ours.conditions & {"cured", "refused"}
        if ours.problem == other.problem and has_forked and "without-fork" not in other.conditions:
            elsewhere = {rank for candidate in candidates for rank in candidate.ranks}
            merged = ours._replace(
                ranks=tuple(sorted({*ours.ranks, *set(other.ranks) - elsewhere})),
                is_fatal=True,
                is_error=True,
                matches=[*ours.matches, *other.matches],
                conditions=ours.conditions | other.conditions & {"worker-crashed"},
            )
            return [*candidates[:index], merged, *candidates[index + 1 :]]
    return [*candidates, other]
