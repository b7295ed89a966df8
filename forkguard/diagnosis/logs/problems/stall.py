"""Horovod's stall warning, in its four formats. own/stalls.py reads forkguard's own reports."""

from __future__ import annotations

import itertools
import re
from bisect import bisect_right
from typing import Iterator

from forkguard._util.ranks import MAX_WORLD_SIZE
from forkguard.catalogue.terms import fix, headline, no_help, why
from forkguard.diagnosis.logs.candidates import Candidate, LogProblem
from forkguard.diagnosis.logs.matches import Kind, Match, Matches, match_at, total
from forkguard.diagnosis.logs.programs import job, outcome
from forkguard.diagnosis.logs.reader.rank_text import RankText, View
from forkguard.diagnosis.logs.signatures import GAP, Parser, Signature, parse_ranks

WARNING = Signature(
    "One or more tensors were submitted|waiting for remainder of ranks",
    rf"One or more tensors were submitted {GAP} of ranks for | for remainder of ranks",
)
_SHUTDOWN = Signature("is stalled for longer than|Will shutdown", "is stalled for longer than")
# The detail of a list is the highest rank in it.
MISSING_LIST, READY_LIST, _LIST_ENTRY = Kind(), Kind(), Kind()

_PHRASES = ("[ready ranks:", "[missing ranks:", "Stalled ranks:", "Missing ranks:", "Stalled ops:")
_OPERATION_LIST = re.compile(r"\[(ready|missing)ranks:([\d,]+)(?:\.\.\.)?\]")
_NEW_WARNING = re.compile(r"Stalledops:|remainderofranks|\0")
_HEADING = re.compile(r"(?:Stalled|Missing)\s*ranks\s*:")
_ADJACENT_ENTRY = re.compile(r"\s*(\d{1,7})!?\s*:\s*\[[^\]\0]*\]?")
_LINE_ENTRY = re.compile(r"^[ \t]*(\d{1,7})!?: \[[^\]\0]*\]?(?=[\s\"]*$)", re.M)
_NEXT_STEP = "forkguard run --stall-after 300 -- YOUR COMMAND    shows where a missing rank is"
_MAX_GAP = 600  # Unlabelled output of other ranks can stand between two entries.

_LINES = (
    headline("some ranks were late for a collective, and then arrived", "survived"),
    why("The other ranks waited for them. The rank that printed this is not to blame."),
    why("This format lists the ranks that arrived; the rest are missing.", "ready-list"),
    why(
        "This format lists the ranks that arrived, and the log does not give the job's size: "
        "any rank above the highest listed is missing too.",
        "ready-list-without-size",
    ),
    why("Every rank is missing, so the ranks name their operations differently.", "all-missing"),
    why("Horovod then shut the job down (HOROVOD_STALL_SHUTDOWN_TIME_SECONDS).", "shut-down"),
    fix("give each collective the same name and order on every rank", "all-missing"),
    fix(
        "give every rank the same number of batches, or call hvd.join() after the last",
        unless="all-missing survived",
    ),
    fix("look for a collective under a condition such as hvd.rank() == 0", unless="survived"),
    fix("raise HOROVOD_STALL_CHECK_TIME_SECONDS if the wait is expected", "survived"),
    no_help("HOROVOD_STALL_CHECK_DISABLE=1 only hides the warning", unless="survived"),
)


def _lists_by_operation(view: View) -> Iterator[Match]:
    """Read "allreduce.0 [missing ranks: 1, 3]" and "[ready ranks: 0, 2]"."""
    lists = list(_OPERATION_LIST.finditer(view.text))
    starts = [found.start() for found in _NEW_WARNING.finditer(view.text)] if lists else []
    for (_, form), group in itertools.groupby(
        lists, key=lambda found: (bisect_right(starts, found.start()), found[1])
    ):
        warning = list(group)
        sets = [set(parse_ranks(text)) for text in {found[2] for found in warning}]
        listed = set.union(*sets)
        # A rank has arrived only if it is ready for every operation.
        kind, ranks = (
            (READY_LIST, set.intersection(*sets)) if form == "ready" else (MISSING_LIST, listed)
        )
        yield match_at(kind, view, warning[0].start())._replace(
            named_ranks=tuple(sorted(ranks)),
            detail=str(max(listed, default=0)),
            last_line=view.line_at(warning[-1].start()).number,
        )


def _entries(text: str, start: int, end: int) -> Iterator[re.Match[str]]:
    while entry := _ADJACENT_ENTRY.match(text, start, end) or _LINE_ENTRY.search(text, start, end):
        if entry.start() - start > _MAX_GAP or "\0" in text[start : entry.start()]:
            return
        yield entry
        start = entry.end()


def _lists_by_rank(view: View) -> Iterator[Match]:
    """Read "Missing ranks:", with a line such as "3: [allreduce.0]" for each."""
    headings = list(_HEADING.finditer(view.text))
    ends = [heading.start() for heading in headings[1:]] + [len(view.text)]
    for heading, end in zip(headings, ends):
        entries = list(_entries(view.text, heading.end(), end))
        ranks = tuple(sorted({int(entry[1]) for entry in entries}))
        for entry in entries[:3]:
            match = match_at(_LIST_ENTRY, view, entry.start(1))
            yield match._replace(named_ranks=ranks, detail=entry[1])
        if entries:
            yield match_at(MISSING_LIST, view, heading.start())._replace(
                named_ranks=ranks,
                detail=str(ranks[-1]),
                last_line=view.line_at(entries[-1].end() - 1).number,
            )


def _parse_lists(text: RankText) -> Iterator[Match]:
    if "ranks:" in text.compact.text:
        yield from _lists_by_operation(text.compact)
        yield from _lists_by_rank(text.spaced)


def _find(matches: Matches) -> Iterator[Candidate]:
    lists, warnings = matches.of(MISSING_LIST, READY_LIST), matches.of(WARNING)
    shutdown = matches.of(_SHUTDOWN)
    if not (lists or warnings or shutdown):
        return
    conditions = {"shut-down"} if shutdown else set()
    # Earlier warnings may be about stalls that cleared. The last one names who is still missing.
    last = sorted(lists, key=lambda match: match.last_line)[-1:]
    ranks: tuple[int, ...] = ()
    if last:
        ranks, highest = last[0].named_ranks, int(last[0].detail)
        sizes = (int(match.detail) for match in matches.of(job.WORLD_SIZE))
        size = next((size for size in sizes if highest < size <= MAX_WORLD_SIZE), None)
        if last[0].kind is READY_LIST:
            conditions.add("ready-list" if size else "ready-list-without-size")
            ranks = tuple(sorted(set(range(size or highest + 1)) - set(ranks)))
        if size and len(ranks) == size > 1:
            conditions.add("all-missing")
    yield Candidate(
        "stall",
        warnings[:1] + last + shutdown,
        ranks,
        max(total(warnings), total(lists), 1),
        also_quoted=[entry for entry in matches.of(_LIST_ENTRY) if entry.named_ranks == ranks],
        conditions=frozenset(conditions),
        next_step=_NEXT_STEP,
    )


def _has_cleared(matches: Matches, stall: Candidate) -> bool:
    # A missing rank may be busy with steps of its own, so only a waiting rank's progress counts.
    waiting = {match.rank for match in matches.of(job.PROGRESS)} - set(stall.ranks)
    messages = [*stall.matches, *matches.of(WARNING)]
    has_continued = outcome.job_continued(matches, messages, waiting, stall.ranks)
    return has_continued and "shut-down" not in stall.conditions


_SIGNATURES = (WARNING, _SHUTDOWN, Parser(_PHRASES, _parse_lists))
PROBLEM = LogProblem(_SIGNATURES, _find, _LINES, _has_cleared, is_recoverable=True)
