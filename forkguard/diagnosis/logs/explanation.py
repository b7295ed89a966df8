"""Decides what ended the job, and words the findings."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from forkguard._util.text import counted
from forkguard.catalogue import PROBLEMS, Advice, advise
from forkguard.catalogue.from_logs import NOTES, next_step
from forkguard.diagnosis.logs import deaths, own_stalls, suspects
from forkguard.diagnosis.logs.reading import Reading
from forkguard.diagnosis.logs.sightings import Quote, Sighting, Sightings
from forkguard.diagnosis.logs.suspects import Suspect
from forkguard.diagnosis.model import Finding
from forkguard.records.sites import Frame

CAUSE, CONSEQUENCE, OTHER = ROLES = ("cause", "consequence", "other")
_QUOTES_OF_SIGNS = 3
_MOST_WEIGHED = 64
_DEATHS = {
    "abort": "SIGABRT",
    "segfault": "SIGSEGV",
    "kill": "SIGKILL, perhaps for want of memory",
    "signal": "a signal",
    "exit": "a process that exited with an error",
}


class LogFinding(NamedTuple):
    finding: Finding
    role: str
    quotes: tuple[Quote, ...]
    reporters: tuple[int, ...]  # the ranks that wrote of it
    next_step: str
    has_cleared: bool


class Ending(NamedTuple):
    problem: str | None  # None: it is none of forkguard's problems.
    summary: str
    ranks: tuple[int, ...]
    where: Frame | None = None
    quote: Quote | None = None


class Explanation(NamedTuple):
    logs: tuple[str, ...]
    unread: tuple[tuple[str, str], ...]
    ending: Ending | None  # None: the logs show no failure that ended the job.
    findings: tuple[LogFinding, ...]  # by role
    counts_are_exact: bool
    notes: tuple[str, ...]


def _has_cleared(seen: Sightings, stall: Suspect) -> bool:
    if "shut-down" in stall.conditions:
        return False
    # A missing rank may be busy with steps of its own. Only the waiting ones prove anything.
    waiting = {sign.rank for sign in seen.of("progress")} - set(stall.ranks)
    return deaths.went_on(seen, [*stall.signs, *seen.of("stall-warning")], waiting, stall.ranks)


def _after_outcome(seen: Sightings, suspect: Suspect) -> Suspect:
    """Acquit a suspect that the job outlived."""
    if suspect.problem == "stall":
        was_outlived = _has_cleared(seen, suspect)
    else:
        is_aborted = suspect.problem == "efa-fork-abort" and "refused" not in suspect.conditions
        witnesses = () if is_aborted else suspect.ranks
        was_outlived = deaths.went_on(seen, suspect.signs, witnesses)
    if not was_outlived:
        return suspect
    was_overcome = suspect.problem in ("stall", "fork-enomem", "mpi-peer-lost")
    return suspect._replace(
        is_fatal=False,
        is_error=suspect.is_error and not was_overcome,
        conditions=suspect.conditions | {"outlived"},
    )


def _exceptions(seen: Sightings) -> list[Sighting]:
    """Return each rank's last exception that is none of our problems, unless the rank went on."""
    bereaved = {sign.rank for sign in seen.of("peer-lost")} - {None}
    last = {sign.rank: sign for sign in sorted(seen.of("exception"), key=lambda s: s.last_line)}
    return [
        sign
        for rank, sign in list(last.items())[:_MOST_WEIGHED]
        if rank not in bereaved and not deaths.went_on(seen, [sign], [rank])
    ]


def _by_exception(sign: Sighting, ranks: Sequence[int] = ()) -> Ending:
    ranks = ranks if sign.rank is None else [sign.rank]
    return Ending(None, f"a Python {sign.detail}", tuple(ranks), sign.where, sign.quote)


def _foreign_ending(seen: Sightings) -> Ending | None:
    exceptions = _exceptions(seen)
    for death in deaths.first_deaths(seen):
        manner = deaths.manner(death)
        own = [sign for sign in exceptions if sign.rank is None or sign.rank in death.named]
        if own and manner == "exit":
            return _by_exception(own[-1], death.named)
        return Ending(None, _DEATHS[manner], death.named, quote=death.quote)
    for sign in seen.of("out-of-memory"):
        return Ending(None, "the kernel's out-of-memory killer", (), quote=sign.quote)
    for sign in seen.of("stopped"):
        return Ending(None, "the scheduler", (), quote=sign.quote)
    for sign in seen.of("worker-segfault"):
        if not deaths.went_on(seen, [sign], [sign.rank]):
            return Ending(
                None, "SIGSEGV in a worker", deaths.writers(seen, [sign]), quote=sign.quote
            )
    # An exception may have been caught. It counts if it is the last news, or its rank is missed.
    has_echo = seen.has("peer-lost", "stall-warning", "stall-missing", "stall-ready")
    for sign in exceptions:
        if has_echo or not deaths.went_on(seen, [sign], None):
            return _by_exception(sign)
    return None


def _fits(suspect: Suspect, death: Sighting) -> bool:
    """Whether the suspect explains the death that the launcher reports first."""
    if suspect.ranks and death.named and not set(suspect.ranks) & set(death.named):
        return False
    return deaths.manner(death) in ("exit", "abort") or suspect.problem == "child-segfault"


def _cause(seen: Sightings, fatal: list[Suspect], foreign: Ending | None) -> Suspect | None:
    crashes = [suspect for suspect in fatal if suspect.problem != "stall"]
    first_deaths = deaths.first_deaths(seen)
    fitting = [s for s in crashes if any(_fits(s, death) for death in first_deaths)]
    if foreign and first_deaths and not fitting:
        has_own_cause = foreign.where or deaths.manner(first_deaths[0]) != "exit"
        crashes = [] if has_own_cause else crashes
    for crash in fitting or crashes:
        return crash
    for stall in (suspect for suspect in fatal if suspect.problem == "stall"):
        if foreign and set(foreign.ranks) & set(stall.ranks):
            return None
        if "shut-down" in stall.conditions or not (foreign and foreign.ranks):
            return stall
    return None


def _hang(seen: Sightings, fatal: list[Suspect]) -> Suspect | None:
    """Return a stall of the watchdogs' after which no death is news: it was ended for hanging."""
    manners = {deaths.manner(death) for death in deaths.first_deaths(seen)}
    has_other_end = manners - {"exit"} or (manners and _exceptions(seen))
    is_last_news = seen.has("stopped", "cancelled") or not has_other_end
    stalls = (suspect for suspect in reversed(fatal) if suspect.worded)
    return next((stall for stall in stalls if is_last_news or "open" not in stall.conditions), None)


def _origin(seen: Sightings, gathered: list[Suspect]) -> tuple[Suspect | None, Ending | None]:
    """Return the problem that ended the job, or else what did."""
    fatal = [suspect for suspect in gathered if suspect.is_fatal]
    hang = _hang(seen, fatal)
    if not hang:
        ending = _foreign_ending(seen)
        return _cause(seen, fatal, ending), ending
    missing = set(hang.ranks)
    for crash in fatal:
        if crash.problem != "stall" and missing.intersection(crash.ranks):
            return crash, None
    for sign in _exceptions(seen) if "gone" in hang.conditions else ():
        if sign.rank in missing:
            return None, _by_exception(sign)
    return hang, None


def _role(suspect: Suspect, cause: Suspect | None, ending: Ending | None) -> str:
    if suspect is cause:
        return CAUSE
    if not ending or "outlived" in suspect.conditions:
        return OTHER
    if suspect.problem == "stall":
        shares_ranks = set(suspect.ranks) & set(ending.ranks)
        return CONSEQUENCE if shares_ranks or not (suspect.ranks and ending.ranks) else OTHER
    is_echo = suspect.problem == "mpi-peer-lost" or "after-exec" in suspect.conditions
    return CONSEQUENCE if is_echo else OTHER


def _advice(suspect: Suspect, background: frozenset[str]) -> Advice:
    conditions, values = suspect.conditions, dict(suspect.values)
    if "guarded" not in conditions:
        conditions |= background
    if "huge-pages-off" in conditions and suspect.problem == "fork-enomem":
        conditions -= {"efa"}  # Its one cure is in force already.
    usual = advise(suspect.problem, conditions, values)
    if not suspect.variant:
        return usual
    special = advise(suspect.problem, conditions | {suspect.variant}, values)
    parts = (tuple(x for x in new if x not in old) for new, old in zip(special[1:], usual[1:]))
    return Advice(special.headline, *parts)


def _quotes(seen: Sightings, suspect: Suspect, role: str) -> tuple[Quote, ...]:
    signs = [*suspect.signs[:_QUOTES_OF_SIGNS], *suspect.support]
    if role == CAUSE and suspect.problem != "stall":
        signs += [death for death in deaths.first_deaths(seen) if _fits(suspect, death)][:1]
    return tuple(sorted({sign.quote for sign in signs}))


def _worded(seen: Sightings, suspect: Suspect) -> Finding:
    advice = _advice(suspect, suspects.background(seen))
    # As in a report: our headline is in the present tense, so the title suits a plain error better.
    is_plain = "guarded" in suspect.conditions and suspect.problem in (
        "efa-fork-abort",
        "fork-enomem",
    )
    is_plain &= not suspect.conditions & {"cured", "undecided", "refused", "aborted", "assumed"}
    is_plain |= suspect.problem == "fork-enomem" or advice.headline == suspect.problem
    return Finding(
        problem=suspect.problem,
        severity="error" if suspect.is_error else "warning",
        title=PROBLEMS[suspect.problem].title if is_plain else advice.headline,
        advice=advice,
        ranks=suspect.ranks,
        total=suspect.total,
        where=suspect.where,
    )


def _finding(seen: Sightings, suspect: Suspect, role: str) -> LogFinding:
    finding = suspect.worded or _worded(seen, suspect)
    step = next_step(suspect.problem, suspect.conditions | {suspect.variant})
    reporters = deaths.writers(seen, suspect.signs)
    has_cleared = "outlived" in suspect.conditions
    return LogFinding(finding, role, _quotes(seen, suspect, role), reporters, step, has_cleared)


def _are_counts_exact(reading: Reading) -> bool:
    return not (reading.has_sampled or reading.seen.has_dropped or reading.pieces.has_dropped)


def _notes(reading: Reading, cause: Suspect | None) -> Iterator[str]:
    yield from reading.notes
    for kind, note in NOTES.items():
        for sign in reading.seen.of(kind)[:1]:
            yield f"{sign.quote.file}:{sign.quote.line}: {note}"
    for sign in _exceptions(reading.seen)[:1] if cause else ():
        place = f"{sign.quote.file}:{sign.quote.line}"
        yield f"{place}: There is a Python {sign.detail} too, which may deserve a look."
    if reading.pieces.damaged:
        records = counted(reading.pieces.damaged, "record")
        yield f"{records} in forkguard's data lines could not be read: cut, changed or too new."
    if not _are_counts_exact(reading):
        yield "A message repeats so often that it was sampled: counts and ranks may be too few."


def explain(paths: Sequence[str]) -> Explanation:
    """Read the logs as those of one job."""
    reading = Reading(paths)
    seen = reading.seen
    gathered = [_after_outcome(seen, suspect) for suspect in suspects.gather(seen)]
    gathered = own_stalls.merged(reading, gathered)
    cause, ending = _origin(seen, gathered)
    if cause:
        found = _finding(seen, cause, CAUSE)
        ending = Ending(
            cause.problem, found.finding.title, cause.ranks, cause.where, found.quotes[0]
        )

    findings = []
    for suspect in gathered:
        role = _role(suspect, cause, ending)
        if suspect.problem == "mpi-peer-lost" and ending and role == CONSEQUENCE:
            known = frozenset({"cause-known"} if cause or ending.ranks else ())
            suspect = suspect._replace(ranks=ending.ranks or suspect.ranks, conditions=known)
        findings.append(_finding(seen, suspect, role))
    findings.sort(key=lambda found: (ROLES.index(found.role), found.finding.severity))
    return Explanation(
        tuple(reading.logs),
        tuple(reading.unread),
        ending,
        tuple(findings),
        counts_are_exact=_are_counts_exact(reading),
        notes=tuple(_notes(reading, cause)),
    )
