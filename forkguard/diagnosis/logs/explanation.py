"""explain(): from the logs of one job to worded findings, with the cause first."""

from __future__ import annotations

from typing import Collection, Iterator, NamedTuple, Sequence

from forkguard._util.text import counted
from forkguard.catalogue import PROBLEMS, Advice, advise
from forkguard.catalogue.terms import why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import Ending, Tier, ending_of
from forkguard.diagnosis.logs import cause
from forkguard.diagnosis.logs.candidates import SURVIVED, Candidate
from forkguard.diagnosis.logs.matches import Matches
from forkguard.diagnosis.logs.own import forks, stalls
from forkguard.diagnosis.logs.problems import LOG_PROBLEMS
from forkguard.diagnosis.logs.programs import labels, tracebacks
from forkguard.diagnosis.logs.reader.quotes import Quote
from forkguard.diagnosis.logs.scan import Scan
from forkguard.diagnosis.model import Finding

CAUSE, CONSEQUENCE, OTHER = ROLES = ("cause", "consequence", "other")
_MAX_QUOTES = 3
_SURVIVED_LINE = why("The job continued afterwards.", SURVIVED)


class LogFinding(NamedTuple):
    finding: Finding
    role: str
    quotes: tuple[Quote, ...]
    reporters: tuple[int, ...]  # the ranks that printed it
    next_step: str
    has_cleared: bool


class Explanation(NamedTuple):
    logs: tuple[str, ...]
    unread: tuple[tuple[str, str], ...]
    ending: Ending | None  # None if the logs show no failure that ended the job
    findings: tuple[LogFinding, ...]  # by role
    counts_are_exact: bool
    notes: tuple[str, ...]


def _candidates(scan: Scan) -> list[Candidate]:
    candidates = list(forks.find(scan.matches))
    for problem in LOG_PROBLEMS.values():
        for candidate in problem.find(scan.matches):
            candidates = forks.merge(candidates, candidate)
    for index, candidate in enumerate(candidates):
        problem = LOG_PROBLEMS[candidate.problem]
        if problem.was_survived(scan.matches, candidate):
            candidates[index] = candidate._replace(
                is_fatal=False,
                is_error=candidate.is_error and not problem.is_recoverable,
                conditions=candidate.conditions | {SURVIVED},
            )
    return stalls.merge(candidates, scan.matches, scan.data)


def _advice(candidate: Candidate) -> Advice:
    problem, conditions, printed = candidate.problem, candidate.conditions, candidate.printed
    lines = (*LOG_PROBLEMS[problem].lines, _SURVIVED_LINE)

    def under(conditions: Collection[str]) -> Advice:
        return advise(problem, conditions, candidate.values, lines)

    def added(new: Advice, old: Advice) -> Iterator[tuple[str, ...]]:
        return (tuple(x for x in more if x not in known) for more, known in zip(new[1:], old[1:]))

    usual = under(conditions)
    if candidate.variant:
        special = under(conditions | {candidate.variant})
        return Advice(special.headline, *added(special, usual))
    if not printed:
        return usual
    # Keep what forkguard printed, and add what only the rest of the log shows.
    in_job = under(conditions - {SURVIVED, "worker-crashed"})
    base = printed if printed.fixes else in_job
    headline = printed.headline if usual.headline == in_job.headline else usual.headline
    return Advice(headline, *((*old, *new) for old, new in zip(base[1:], added(usual, in_job))))


def _finding(matches: Matches, candidate: Candidate, role: str) -> LogFinding:
    problem, advice = candidate.problem, _advice(candidate)
    finding = candidate.finding or Finding(
        problem=problem,
        severity="error" if candidate.is_error else "warning",
        title=PROBLEMS[problem].title if advice.headline in (problem, "") else advice.headline,
        advice=advice,
        ranks=candidate.ranks,
        total=candidate.total,
        where=candidate.where,
    )
    quoted = [*candidate.matches[:_MAX_QUOTES], *candidate.also_quoted]
    if role == CAUSE and problem != "stall":
        quoted += cause.deaths_explained(matches, candidate)[:1]
    return LogFinding(
        finding,
        role,
        tuple(sorted({match.quote for match in quoted})),
        labels.writers(matches, candidate.matches),
        candidate.next_step,
        has_cleared=SURVIVED in candidate.conditions,
    )


def _as_finding(ending: Ending) -> LogFinding:
    finding = Finding(
        ending.kind, "error", ending.summary, ending.advice, ending.ranks, where=ending.where
    )
    return LogFinding(finding, CAUSE, ending.quotes, ending.witnesses, ending.next_step, False)


def _beside_the_cause(matches: Matches, candidate: Candidate, ending: Ending | None) -> LogFinding:
    if not ending or SURVIVED in candidate.conditions:
        return _finding(matches, candidate, OTHER)
    is_consequence = candidate.is_secondary
    if candidate.problem == "stall":
        shares_ranks = set(candidate.ranks) & set(ending.ranks)
        is_consequence = bool(shares_ranks or not (candidate.ranks and ending.ranks))
    elif candidate.problem == "mpi-peer-lost" and ending.tier < Tier.UNEXPLAINED:
        ranks, known = ending.ranks or candidate.ranks, frozenset({"cause-known"})
        candidate = candidate._replace(ranks=ranks, conditions=known, next_step="")
    return _finding(matches, candidate, CONSEQUENCE if is_consequence else OTHER)


def _notes(scan: Scan, evidence: Evidence, ending: Ending | None) -> Iterator[str]:
    yield from scan.notes
    for problem in LOG_PROBLEMS.values():
        for kind, note in problem.notes.items():
            for match in scan.matches.of(kind)[:1]:
                yield f"{match.quote.file}:{match.quote.line}: {note}"
    raised = next((m for m in evidence.exceptions if m.kind is tracebacks.EXCEPTION), None)
    if raised and ending and ending.problem and raised.where != ending.where:
        yield f"{raised.quote.file}:{raised.quote.line}: The log also has a Python {raised.detail}."
    if scan.data.damaged:
        records = counted(scan.data.damaged, "record")
        yield f"{records} in forkguard's data lines could not be read: cut, changed or too new."
    if not scan.is_complete:
        yield "A message repeats so often that only a sample was read: counts and ranks may be low."


def explain(paths: Sequence[str]) -> Explanation:
    scan = Scan(paths)
    candidates = _candidates(scan)
    evidence = Evidence(scan.matches, is_complete=scan.has_every_witness)
    origin = cause.find(evidence, candidates)
    findings = []
    if isinstance(origin, Candidate):
        findings.append(_finding(scan.matches, origin, CAUSE))
        finding, _, quotes, _, next_step, _ = findings[0]
        ending: Ending | None = ending_of(finding, evidence.witnesses)._replace(
            quotes=quotes, next_step=next_step
        )
    else:
        ending = origin
        findings += [_as_finding(ending)] if ending and ending.problem else []
    if ending and ending.tier is Tier.TIMEOUT:  # Then a lost peer is only another witness.
        candidates = [c for c in candidates if c.problem != "mpi-peer-lost"]
    findings += [_beside_the_cause(scan.matches, c, ending) for c in candidates if c is not origin]
    findings.sort(key=lambda found: (ROLES.index(found.role), found.finding.severity))
    return Explanation(
        tuple(scan.logs),
        tuple(scan.unread),
        ending,
        tuple(findings),
        counts_are_exact=scan.is_complete,
        notes=tuple(_notes(scan, evidence, ending)),
    )
