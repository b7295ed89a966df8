"""The report for a terminal, in full and as the summary that ends `forkguard run`."""

from __future__ import annotations

import re
import shlex
from typing import TYPE_CHECKING, Collection, Iterator, Sequence

from forkguard._util.text import counted, ranks_phrase, signal_name, some_of
from forkguard.catalogue import restart
from forkguard.diagnosis.model import Coverage, Finding, Fork, Report
from forkguard.render import ending, stall_text, symbols
from forkguard.render.layout import (
    advice_lines,
    join,
    labelled,
    place_text,
    timestamp,
    traceback_lines,
)
from forkguard.render.outcome import Outcome, item_of

if TYPE_CHECKING:
    from forkguard.diagnosis.fates import Children

_FINDINGS_IN_SUMMARY, _CHILDREN_LISTED = 3, 20


def blamed_line(fork: Fork) -> str:
    if fork.where:
        return place_text(fork.where, fork.first.source)
    return (
        "no line of your code"
        if fork.first.python_stack
        else "native code without debug information"
    )


def extent(fork: Fork) -> str:
    """Return a phrase such as "3 forks on ranks 0, 1"."""
    noun = "restart" if fork.first.problem == restart.PROBLEM else "fork"
    forks = ("" if fork.total_is_exact else "at least ") + counted(fork.total, noun)
    if fork.ranks:
        return f"{forks} on {ranks_phrase(fork.ranks)}"
    names = [re.sub(r"[()]", "", name) for name in fork.workers]  # `explain` reads up to a ")".
    return f"{forks} in {some_of(names)}" if names else forks


def _action_suffix(fork: Fork) -> str:
    return "" if fork.first.action == "logged" else f", {fork.first.action}"


def child_line(finding: Finding) -> Iterator[str]:
    trip = finding.trip
    if trip and trip.tripped_at:
        yield from labelled("child", [place_text(trip.tripped_at, trip.source)])


def heading(finding: Finding, fork: Fork) -> str:
    action = "" if fork.first.is_cured else _action_suffix(fork)  # The title names a cure.
    tag = f"{finding.problem}; {extent(fork)}"
    if finding.trip and fork.total == 1 and fork.ranks:
        tag = f"{finding.problem}; {ranks_phrase(fork.ranks)}"
    return f"{finding.severity}: {finding.title} ({tag}){action}"


def _fix_label(fork: Fork) -> str:
    """If forkguard cured the fork, the fixes say how to do without forkguard."""
    return "for good" if fork.first.is_cured else "fix"


def _fork_finding(finding: Finding, fork: Fork, verbose: bool) -> Iterator[str]:
    first = fork.first
    yield heading(finding, fork)
    yield from labelled("at", [blamed_line(fork)])
    yield from child_line(finding)
    yield from labelled("through", [first.through])
    yield from labelled("first", [f"on {first.host}, pid {first.pid}, {timestamp(first.time)}"])
    yield from advice_lines(finding.advice, _fix_label(fork))
    if verbose:
        yield from labelled("stack", traceback_lines(first.python_stack))
    if verbose or not fork.where:
        yield from labelled("native", [symbols.describe(frame) for frame in first.native_stack])
    trip = finding.trip
    if trip and (verbose or not trip.tripped_at):
        yield from labelled("in child", traceback_lines(trip.python_stack))
        yield from labelled("native", [symbols.describe(frame) for frame in trip.native_stack])


def _finding(finding: Finding, verbose: bool) -> Iterator[str]:
    if finding.fork:
        return _fork_finding(finding, finding.fork, verbose)
    return stall_text.finding_lines(finding, verbose=verbose)


def _fork_list(forks: Sequence[Fork], verbose: bool) -> Iterator[str]:
    for fork in forks:
        place = blamed_line(fork) if fork.where else fork.first.through
        yield f"{fork.first.verdict}{_action_suffix(fork)}: {place}"
        yield f"  {extent(fork)}" + (f"; through {fork.first.through}" if fork.where else "")
        if verbose and not fork.first.problem:  # Other forks have theirs in the findings.
            yield from labelled("why", fork.first.assessment.evidence)
            yield from labelled("stack", traceback_lines(fork.first.python_stack))


def _seen(coverage: Coverage) -> str:
    processes = f"the {counted(coverage.processes, 'process')} that forkguard saw"
    if not coverage.ranks_seen:
        return processes
    world = f" of {coverage.world_size:,}" if coverage.world_size else ""
    if coverage.ranks_unseen:
        world = f": {len(coverage.ranks_seen):,}{world} ranks"
    return f"{processes} ({ranks_phrase(coverage.ranks_seen)}{world})"


def conclusion(report: Report) -> str:
    if not report.ending or report.findings or report.blindness:
        return _count_of_findings(report)
    verb = "was stopped" if report.ending.kind == "cancelled" else "failed"
    return f"The job {verb}. Nothing ties that to a fork in {_seen(report.coverage)}."


def _ending(report: Report) -> Iterator[str]:
    if report.ending and report.ending.problem:
        yield f"{ending.HEADING} {report.ending.summary}."
    elif report.ending:
        yield ending.HEADING
        yield from ending.lines(report.ending)


def _children(children: Children) -> Iterator[str]:
    for child in children.failed[:_CHILDREN_LISTED]:
        whose = "" if child.rank is None else f" of rank {child.rank}"
        origin = f", forked at {child.forked_at}," if child.forked_at else ""
        killed = child.signal and f"was killed by {signal_name(child.signal)}"
        yield f"child {child.pid}{whose}{origin} {killed or f'exited with status {child.status}'}"
    if children.failed:
        failed, well = len(children.failed), children.ended_well
        yield f"Of all children, {failed:,} failed and {well:,} ended well."


def _count_of_findings(report: Report) -> str:
    has_nothing_to_report = not (report.findings or report.coverage.lost_dangers)
    if report.blindness and (has_nothing_to_report or not report.coverage.processes):
        return report.blindness
    findings = counted(len(report.findings), "finding") if report.findings else "No findings"
    accepted = sum(bool(finding.accepted) for finding in report.findings)
    if accepted:
        findings += f" ({'all' if accepted == len(report.findings) else accepted} accepted)"
    if report.coverage.lost_dangers and not report.findings:
        findings = "The findings were lost"
    forks = counted(
        sum(fork.total for fork in report.forks) + report.coverage.unlisted_forks, "fork"
    )
    if any(finding.problem == restart.PROBLEM or not finding.fork for finding in report.findings):
        return f"{findings} in {_seen(report.coverage)}."
    return f"{findings} among {forks} in {_seen(report.coverage)}."


def labelled_notes(report: Report) -> Iterator[tuple[str, str]]:
    coverage = report.coverage
    yield from (("note", note) for note in report.notes)
    if report.blindness and report.findings and not coverage.lost_dangers:
        yield "note", report.blindness
    elif report.hazard_processes:
        processes = counted(report.hazard_processes, "process")
        yield "note", f"The forks of {processes} were judged by the profile {report.assumed}."
    for entry in report.stale:
        place = f"{entry.file} in {entry.function}" if entry.file else "no line"
        yield "stale", f"The baseline's {entry.problem} at {place} did not occur:    {entry.source}"
    helpers = [u.cause or f"{u.program} {u.reason}" for u in coverage.unguarded if u.is_helper]
    if helpers:
        yield "note", f"The forks of these were not seen: {some_of(helpers)}."
    if coverage.unlisted_forks:
        unlisted = counted(coverage.unlisted_forks, "safe fork")
        yield "note", f"{unlisted} in short-lived children are counted but not listed."


def notes(report: Report) -> Iterator[str]:
    return (f"{label}: {text}" for label, text in labelled_notes(report))


def accepted_line(finding: Finding) -> str:
    place = f" at {place_text(finding.where, finding.source)}" if finding.where else ""
    return f"accepted by {finding.accepted}: {finding.problem}{place}"


def _full(report: Report, verbose: bool) -> Iterator[str]:
    jobs = f", job {some_of(list(report.jobs))}" if report.jobs else ""
    started = f", started {timestamp(report.started)}" if report.started else ""
    yield f"Records in {report.directory}{started}{jobs}"
    yield from ["", *_ending(report)] if report.ending else []
    for finding in report.findings:
        yield ""
        if finding.accepted and not verbose:
            yield accepted_line(finding)
        else:
            yield from _finding(finding, verbose)
    listed = [
        fork for fork in report.forks if verbose or fork.first.action in ("allowed", "served")
    ]
    if listed:
        yield ""
        yield from _fork_list(listed, verbose)
    yield ""
    yield from _children(report.children) if report.children and verbose else ()
    for setting in report.settings:
        yield f"forkguard set {setting}. To make that permanent, export it in the job's script."
    yield from notes(report)
    yield conclusion(report) + (" -v lists every fork." if report.forks and not verbose else "")


def render(report: Report, *, verbose: bool = False) -> str:
    return join(_full(report, verbose))


def outcome_of(report: Report, fail_on: str, *, verbose: bool = False) -> Outcome:
    return Outcome(
        conclusion=conclusion(report),
        items=tuple(item_of(one, _finding(one, verbose), fail_on) for one in report.findings),
        gaps=(report.blindness,) if report.blindness else (),
        gaps_fail=fail_on != "never",
        notes=(*_ending(report), *notes(report)),
        result=report,
        verbose=verbose,
    )


def _brief_finding(finding: Finding, fork: Fork) -> Iterator[str]:
    yield heading(finding, fork)
    yield from labelled("at", [blamed_line(fork)])
    yield from child_line(finding)
    if not fork.where:
        yield from labelled("through", [fork.first.through])
    yield from labelled("why", finding.advice.why[:1])
    yield from labelled(_fix_label(fork), finding.advice.fixes[:1])


def live_report(finding: Finding) -> str:
    """Render a fork's finding for the job's standard error, while the job runs."""
    assert finding.fork
    return join(f"forkguard: {line}" for line in _brief_finding(finding, finding.fork))


def _summary(report: Report, verbose: bool, printed: Collection[str]) -> Iterator[str]:
    yield conclusion(report)
    yield from ending.lines(report.ending) if report.ending and not report.ending.problem else ()
    for finding in report.findings[:_FINDINGS_IN_SUMMARY]:
        if finding.accepted:
            yield accepted_line(finding)
        elif finding.fork:
            yield from _brief_finding(finding, finding.fork)
        else:
            has_cleared = finding.stall and finding.stall.outcome == "cleared"
            is_new = finding.title not in printed and not has_cleared
            yield from stall_text.finding_lines(finding, with_stacks=is_new)
    if len(report.findings) > _FINDINGS_IN_SUMMARY:
        yield f"and {len(report.findings) - _FINDINGS_IN_SUMMARY} more"
    if verbose:
        yield from _fork_list(report.forks, verbose)
    yield from notes(report)
    if report.coverage.processes:
        yield f"Full report: forkguard report {shlex.quote(report.directory)}"


def summarise(report: Report, *, verbose: bool = False, printed: Collection[str] = ()) -> str:
    """`printed` holds the titles of the stalls that were shown while the job ran."""
    return join(f"forkguard: {line}" for line in _summary(report, verbose, printed))
