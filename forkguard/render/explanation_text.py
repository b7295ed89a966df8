"""The explanation of a log, for a terminal."""

from __future__ import annotations

from typing import Iterator, Sequence

from forkguard._util.text import counted, ranks_phrase
from forkguard.diagnosis.logs.explanation import CAUSE, CONSEQUENCE, OTHER, Explanation, LogFinding
from forkguard.diagnosis.logs.reader.quotes import Quote
from forkguard.render import ending as ending_text
from forkguard.render import stall_text
from forkguard.render.layout import advice_lines, join, labelled, place_text
from forkguard.render.outcome import Outcome, item_of

HEADINGS = {
    CAUSE: ending_text.HEADING,
    CONSEQUENCE: "What followed from it:",
    OTHER: "Also in the log, with no sign that it ended the job:",
}


def cited(quote: Quote, has_many_logs: bool) -> str:
    place = f"{quote.file}:{quote.line}" if has_many_logs else f"line {quote.line}"
    return f"{place}: {quote.text}"


def _quotes(quotes: Sequence[Quote], explanation: Explanation) -> Iterator[str]:
    return labelled("log", [cited(quote, len(explanation.logs) > 1) for quote in quotes])


def facts_of(found: LogFinding, explanation: Explanation) -> list[str]:
    finding = found.finding
    facts = [finding.problem]
    if finding.ranks:
        role = {"stall": "missing ", "mpi-peer-lost": "lost "}.get(finding.problem, "")
        facts.append(role + ranks_phrase(finding.ranks))
    if finding.total > 1:
        facts.append(
            "at least " * (not explanation.counts_are_exact) + counted(finding.total, "time")
        )
    return facts


def _finding(found: LogFinding, explanation: Explanation, verbose: bool) -> Iterator[str]:
    finding = found.finding
    yield f"{finding.severity}: {finding.title} ({'; '.join(facts_of(found, explanation))})"
    if finding.where and finding.stall:
        yield from labelled("at", [place_text(finding.where, finding.source)])
    elif finding.where:
        yield from labelled("at", [str(finding.where)])
    if finding.problem == "mpi-peer-lost" and found.reporters:
        yield from labelled("seen by", [ranks_phrase(found.reporters)])
    yield from _quotes(found.quotes, explanation)
    yield from advice_lines(finding.advice)
    yield from labelled("next", [found.next_step] if found.next_step else [])
    if finding.stall and (verbose or not found.has_cleared):
        yield from stall_text.stack_lines(finding.stall, verbose=verbose)


def _opening(explanation: Explanation) -> Iterator[list[str]]:
    ending, logs = explanation.ending, explanation.logs
    if not (explanation.findings or ending):
        name = logs[0] if len(logs) == 1 else counted(len(logs), "log")
        yield [f"{name}: nothing recognised" + " in what could be read" * bool(explanation.unread)]
    elif not ending:
        yield ["Nothing in the log shows a failure that ended the job."]
    if ending and not ending.problem:
        quotes = [cited(quote, len(logs) > 1) for quote in ending.quotes]
        yield [HEADINGS[CAUSE], *ending_text.lines(ending, quotes)]


def _sections(explanation: Explanation, verbose: bool) -> Iterator[list[str]]:
    yield from _opening(explanation)
    ending, role = explanation.ending, None
    for found in explanation.findings:
        heading = [HEADINGS[found.role]] if ending and found.role != role else []
        role = found.role
        yield [*heading, *_finding(found, explanation, verbose)]
    if explanation.notes:
        yield [f"note: {note}" for note in explanation.notes]


def render(explanation: Explanation, *, verbose: bool = False) -> str:
    return "\n".join(map(join, _sections(explanation, verbose))) if explanation.logs else ""


def outcome_of(explanation: Explanation, fail_on: str, *, verbose: bool = False) -> Outcome:
    """Split the text into the parts that every format is built from."""
    ending, findings = explanation.ending, explanation.findings
    count = counted(len(findings), "finding") if findings else "Nothing recognised"
    count = "A failed job" if ending and not findings else count
    cause = f" {HEADINGS[CAUSE]} {ending.summary}." if ending else ""
    opening = [line for section in _opening(explanation) for line in section]
    return Outcome(
        conclusion=f"{count} in {counted(len(explanation.logs), 'log')}.{cause}",
        items=tuple(
            item_of(found.finding, _finding(found, explanation, verbose), fail_on)
            for found in findings
        ),
        gaps=tuple(f"Cannot read {name}: {cause}." for name, cause in explanation.unread),
        gaps_fail=True,
        notes=(
            *(opening if findings or ending else ()),
            *(f"note: {n}" for n in explanation.notes),
        ),
        result=explanation,
        verbose=verbose,
    )
