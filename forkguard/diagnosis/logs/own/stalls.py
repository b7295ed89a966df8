"""The stalls that forkguard saw: from the ranks' data lines, or as `run` printed them."""

from __future__ import annotations

from typing import Collection, Iterator, Sequence

from forkguard.catalogue import Advice, restart
from forkguard.diagnosis.logs.candidates import SURVIVED, Candidate
from forkguard.diagnosis.logs.matches import Kind, Match, Matches
from forkguard.diagnosis.logs.own import messages, stall_records
from forkguard.diagnosis.logs.own.data_lines import DataLines
from forkguard.diagnosis.logs.reader.quotes import Quote
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import wording
from forkguard.diagnosis.stalls.states import History
from forkguard.records.sites import Assessment, ForkEvent

# The states of a missing rank whose process may no longer exist.
GONE = frozenset({"dead", "exited-early", "unknown"})

# The usual advice for a rank without a dump is to run explain.
_NO_DUMP_FIXES = (
    "check that the log has that rank's stderr, and that the rank runs under --stall-after",
    "if both hold, the rank died or froze: read its last output, and dmesg on its host",
)


def _history(others: Sequence[Candidate]) -> History:
    """Pass on the forks and restarts in the log, which explain why a rank is missing."""
    forks, restarts = {}, {}
    for other in (other for other in others if other.is_fatal):
        assessment = Assessment("unknown", other.problem, Advice("", (), (), (), ()), {}, (), {})
        for rank in other.ranks:
            event = ForkEvent(
                other.where, "logged", 1, assessment, rank, "?", 0, 0.0, None, "", (), ()
            )
            if other.problem == "efa-fork-abort" or "aborted" in other.conditions:
                forks[rank] = event
            elif other.problem == restart.PROBLEM and "refused" not in other.conditions:
                restarts[rank] = event
    return History(fatal_forks=forks, restarts=restarts)


def _candidate(finding: Finding, quoted: Sequence[Match], conditions: Collection[str]) -> Candidate:
    is_error = finding.severity == "error"
    return Candidate(
        "stall",
        quoted,
        finding.ranks,
        finding.total,
        is_fatal=is_error,
        is_error=is_error,
        conditions=frozenset(conditions if is_error else [SURVIVED]),
        where=finding.where,
        next_step="",
        finding=finding,
    )


def _quoted(
    matches: Matches, finding: Finding, entries: Sequence[stall_records.Entry]
) -> list[Match]:
    """Choose a waiting rank's message, a missing rank's, and that of the outcome."""
    dumps = [entry.dump for entry in entries if entry.dump]
    places = [item.where for dump in dumps for item in (dump.waiting, dump.main) if item]
    lines = {None, *(place.line for place in places if place)}
    found = matches.of(messages.RANK_STALL, messages.RANK_HINT)
    waiting = {dump.author.rank for dump in dumps if dump.waiting}
    outcomes = {entry.event.kind for entry in entries if entry.event}
    placed = [match for match in found if match.where and match.where.line in lines]
    groups = (
        [match for match in placed if match.rank in waiting],
        [match for match in placed if match.rank in finding.ranks],
        [match for match in found if match.conditions & outcomes],
    )
    file, line = min(entry[:2] for entry in entries)
    data = Match(Kind(), Quote(file, line, "(forkguard's data lines)"), line)
    return [group[0] for group in groups if group] or [data]


def _from_ranks(matches: Matches, data: DataLines, history: History) -> Iterator[Candidate]:
    found = list(stall_records.find(data, matches))
    entries = {(recorded.began, recorded.waited): group for recorded, group in found}
    for finding in wording.findings((recorded for recorded, _ in found), history):
        stall = finding.stall
        assert stall
        conditions = {stall.outcome, *(party.state for party in stall.missing)}
        if stall.missing and stall.missing[0].cause == "unwatched":
            finding = finding._replace(advice=finding.advice._replace(fixes=_NO_DUMP_FIXES))
            conditions.add("no-dump")
        quoted = _quoted(matches, finding, entries[stall.began, stall.waited])
        yield _candidate(finding, quoted, conditions)


def _as_printed(match: Match) -> Candidate:
    assert match.advice
    severity = "warning" if "warning" in match.conditions else "error"
    title, ranks = match.advice.headline, match.named_ranks
    finding = Finding("stall", severity, title, match.advice, ranks, match.times, match.where)
    return _candidate(finding, [match], match.conditions)


def _from_run(matches: Matches) -> list[Candidate]:
    """`run` prints a stall whenever it changes, and again in its summary, so the last word counts.

    It prints a stall that cleared as a bare heading, and one that is only slow as a full warning.
    """
    latest: dict[tuple[int, ...] | None, Match] = {}  # the warnings by rank, and the one error
    for match in matches.of(messages.RUN_STALL):
        is_error = "error" in match.conditions
        if is_error or _is_bare(match):
            latest = {ranks: earlier for ranks, earlier in latest.items() if _is_bare(earlier)}
            latest.pop(None, None)
        latest[None if is_error else match.named_ranks] = match
    return [_as_printed(match) for match in latest.values()]


def _is_bare(match: Match) -> bool:
    return not (match.advice and match.advice.why)


def _better_informed(from_ranks: list[Candidate], from_run: list[Candidate]) -> list[Candidate]:
    """Data lines have the stacks, but only `run` sees a rank that is dead or frozen."""
    if not from_ranks:
        return from_run
    cleared = [stall for stall in from_ranks if not stall.is_error]
    error = next((stall for stall in from_ranks if stall.is_error), None)
    for stall in (stall for stall in from_run if stall.is_error):
        if not error:
            is_better = bool(stall.conditions & {"ended", *GONE})
        else:
            has_no_dump = "no-dump" in error.conditions and {*stall.ranks} <= {*error.ranks}
            knows_why = bool(stall.ranks and (stall.where or stall.conditions & GONE))
            is_better = knows_why and (has_no_dump or not error.ranks)
        if is_better:
            return [*cleared, stall]
    return from_ranks


def _with_horovod(ours: list[Candidate], horovod: Candidate) -> list[Candidate]:
    """Horovod's warning is about one of our stalls, unless it continues after they all cleared."""
    last = max(horovod.matches, key=lambda match: match.last_line)

    def covers(stall: Candidate) -> bool:
        later = (
            m.quote.file != last.quote.file or m.last_line > last.last_line for m in stall.matches
        )
        return stall.is_error or not horovod.is_error or any(later)

    covering = [stall for stall in ours if covers(stall)]
    if not covering:
        return [*ours, horovod]
    same = max(covering, key=lambda stall: (stall.is_error, stall.ranks == horovod.ranks))
    quoted = [*horovod.matches[:2], *horovod.also_quoted[:1]]
    return [stall._replace(also_quoted=quoted) if stall is same else stall for stall in ours]


def merge(candidates: list[Candidate], matches: Matches, data: DataLines) -> list[Candidate]:
    """Add forkguard's stalls, which replace Horovod's warning about the same stall."""
    others = [candidate for candidate in candidates if candidate.problem != "stall"]
    ours = _better_informed([*_from_ranks(matches, data, _history(others))], _from_run(matches))
    for horovod in (candidate for candidate in candidates if candidate.problem == "stall"):
        ours = _with_horovod(ours, horovod)
    return others + ours
