"""The stalls that forkguard saw in a job, by the data lines or else by the words of `run`."""

from __future__ import annotations

from typing import Container, Iterator, Sequence

from forkguard.catalogue import Advice, restart
from forkguard.catalogue import stall as catalogue
from forkguard.catalogue.from_logs import SILENT_RANK_FIXES
from forkguard.diagnosis.logs import stall_words, timeline
from forkguard.diagnosis.logs.reading import Reading
from forkguard.diagnosis.logs.sightings import Quote, Sighting, Sightings
from forkguard.diagnosis.logs.suspects import Suspect
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import wording
from forkguard.diagnosis.stalls.states import History
from forkguard.records.sites import Assessment, ForkEvent

_UNWATCHED = catalogue.CAUSES["unwatched"]
_GONE = ("dead", "exited-early", "unknown")


def _event(suspect: Suspect, rank: int) -> ForkEvent:
    assessment = Assessment("unknown", suspect.problem, Advice("", (), (), (), ()), {}, (), {})
    return ForkEvent(suspect.where, "logged", 1, assessment, rank, "?", 0, 0.0, None, "", (), ())


def _history(others: Sequence[Suspect]) -> History:
    fatal = [suspect for suspect in others if suspect.is_fatal]
    stopped = [s for s in fatal if s.problem == "efa-fork-abort" or "aborted" in s.conditions]
    restarted = [s for s in fatal if s.problem == restart.PROBLEM]
    restarted = [s for s in restarted if not s.conditions & {"refused", "aborted"}]
    return History(
        fatal_forks={rank: _event(suspect, rank) for suspect in stopped for rank in suspect.ranks},
        restarts={rank: _event(suspect, rank) for suspect in restarted for rank in suspect.ranks},
    )


def _suspect(finding: Finding, signs: Sequence[Sighting], conditions: set[str]) -> Suspect:
    is_error = finding.severity == "error"
    if finding.advice.fixes == _UNWATCHED.fixes:  # That advice is to run explain.
        finding = finding._replace(advice=finding.advice._replace(fixes=SILENT_RANK_FIXES))
        conditions = conditions | {"silent", "gone"}
    return Suspect(
        "stall",
        signs,
        finding.ranks,
        finding.total,
        is_fatal=is_error,
        is_error=is_error,
        conditions=frozenset({"watched", *conditions}),
        where=finding.where,
        worded=finding,
    )


def _signs(seen: Sightings, finding: Finding, told: timeline.Told) -> list[Sighting]:
    """Return what is worth quoting: a wait, a missing rank's own word, and the outcome."""
    dumps = told.episode.dumps
    speakers: dict[str, Container[int | None]] = {
        "rank-waits": {rank for rank, dump in dumps.items() if dump.waiting},
        "rank-absent": set(finding.ranks),
        f"rank-{told.episode.outcome}": {e.event.author.rank for e in told.entries if e.event},
    }
    places = {dump.main.where for dump in dumps.values() if dump.main}
    places |= {dump.waiting.where for dump in dumps.values() if dump.waiting}
    lines = {None, *(place.line for place in places if place)}
    signs: list[Sighting] = []
    for kind, ranks in speakers.items():
        words = (word for word in seen.of(kind) if word.rank in ranks)
        signs += [word for word in words if (word.where and word.where.line) in lines][:1]
    first = min(told.entries, key=lambda entry: entry[:2])
    quote = Quote(first.file, first.line, "(forkguard's data lines)")
    return signs or [Sighting("data", quote, None, False, last_line=first.line)]


def _from_data(reading: Reading, history: History) -> Iterator[Suspect]:
    stalls = list(timeline.stalls(reading.pieces, reading.seen.of(*stall_words.KINDS_OF_A_RANK)))
    by_time = {(told.episode.began, told.episode.waited): told for told in stalls}
    for finding in wording.findings((told.episode for told in stalls), history):
        assert finding.stall
        conditions = {"outlived" if finding.stall.outcome == "cleared" else finding.stall.outcome}
        if any(party.state in _GONE for party in finding.stall.missing):
            conditions.add("gone")
        signs = _signs(reading.seen, finding, by_time[finding.stall.began, finding.stall.waited])
        yield _suspect(finding, signs, conditions)


def _as_printed(sign: Sighting) -> Suspect:
    def lines(label: str) -> tuple[str, ...]:
        return tuple(text for name, text in sign.values if name == label)

    (title,) = lines("title")
    advice = Advice(title, lines("why"), lines("fix"), (), lines("no help"))
    severity = "warning" if "outlived" in sign.conditions else "error"
    finding = Finding("stall", severity, title, advice, sign.named, sign.times, sign.where)
    is_gone = "exited early" in title or " dead" in title
    return _suspect(finding, [sign], {*sign.conditions, *["gone"] * is_gone})


def _from_run(seen: Sightings) -> list[Suspect]:
    """Its closing summary has every stall. Without one, only the latest news can still hold."""
    news = seen.of("run-stall")
    summed_up = [sign for end in seen.of("run-summary") for sign in seen.after(end, "run-stall")]
    cleared = {sign.named: sign for sign in news if "outlived" in sign.conditions}
    latest = [sign for sign in news[-1:] if "outlived" not in sign.conditions]
    return [_as_printed(sign) for sign in summed_up or [*cleared.values(), *latest]]


def _best(from_data: list[Suspect], from_run: list[Suspect]) -> list[Suspect]:
    """Only `run` sees a rank that is dead or frozen, for such a rank prints nothing."""
    if not from_data:
        return from_run
    cleared = [suspect for suspect in from_data if not suspect.is_error]
    errors = [suspect for suspect in from_data if suspect.is_error]
    outside = [suspect for suspect in from_run if suspect.is_error]
    if not errors:
        return cleared + [s for s in outside if s.conditions & {"ended", "gone"}]
    informed = [s for s in outside if s.ranks and "silent" not in s.conditions]
    for suspect in informed:
        is_unplaced = "silent" in errors[0].conditions and {*suspect.ranks} <= {*errors[0].ranks}
        if is_unplaced or not errors[0].ranks:
            return [*cleared, suspect]
    return from_data


def _with_horovod(ours: list[Suspect], theirs: Suspect) -> list[Suspect]:
    """Horovod's warning is about a stall of ours, unless it goes on after all of ours cleared."""
    last = max(theirs.signs, key=lambda sign: sign.last_line)

    def covers(suspect: Suspect) -> bool:
        later = [
            s
            for s in suspect.signs
            if s.quote.file != last.quote.file or s.last_line > last.last_line
        ]
        return suspect.is_error or not theirs.is_error or bool(later)

    fitting = [at for at, suspect in enumerate(ours) if covers(suspect)]
    if not fitting:
        return [*ours, theirs]
    at = max(fitting, key=lambda at: (ours[at].is_error, ours[at].ranks == theirs.ranks))
    joined = ours[at]._replace(support=[*theirs.signs[:2], *theirs.support[:1]])
    return [*ours[:at], joined, *ours[at + 1 :]]


def merged(reading: Reading, gathered: list[Suspect]) -> list[Suspect]:
    """Add our stalls to the suspects, in the place of Horovod's warning of the same."""
    others = [suspect for suspect in gathered if suspect.problem != "stall"]
    ours = _best(list(_from_data(reading, _history(others))), _from_run(reading.seen))
    if not ours:
        return gathered
    for suspect in gathered:
        if suspect.problem == "stall":
            ours = _with_horovod(ours, suspect)
    return others + ours
