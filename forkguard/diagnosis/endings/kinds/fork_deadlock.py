"""The job hung right after a warning about a fork. The catalogue has the fixes.

Healthy logs are full of these warnings. The one of tokenizers is left out: it means safe.
"""

from __future__ import annotations

from forkguard._util.text import duration
from forkguard.catalogue.terms import headline, next_step, no_help, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.matches import Match
from forkguard.diagnosis.logs.programs import job, launchers
from forkguard.diagnosis.logs.signatures import Signature

_WARNING = Signature(
    "JAX is multithreaded|is multi-threaded, use of|skipping fork() handlers",
    r"(?P<detail>JAX|gRPC) (?:is multithreaded|,skipping fork) | is multi-threaded, use of fork",
    is_clue=True,
)
_LOADER_TIMEOUT = Signature("DataLoader timed out")
_LINES_FOR_EACH_WARNING, _OTHER_LINES, _TRACEBACK_LINES = 3, 12, 40
_SHORTEST_HANG = 600  # seconds

_LINES = (
    headline("the job went silent after {who} forked with threads running"),
    why("That warning is common in healthy jobs, but here all progress stops at it."),
    why("The last line is {silence} older than the stop."),
    why("A deadlock in the child is likely. The log does not prove it."),
    no_help("a longer time limit or timeout"),
)


def _last_words(evidence: Evidence, stop: Match) -> list[Match]:
    """Return the warnings after which nothing happens until the stop."""
    file = stop.quote.file
    steps = [m.last_line for m in evidence.matches.of(job.PROGRESS) if m.quote.file == file]
    warnings = [m for m in evidence.standing(_WARNING) if m.quote.file == file]
    warnings = [match for match in warnings if match.last_line > max(steps, default=0)]
    room = _OTHER_LINES + _LINES_FOR_EACH_WARNING * len(warnings)
    room += (
        0 if stop.kind in (launchers.TIME_LIMIT, launchers.SLURM_CANCELLED) else _TRACEBACK_LINES
    )
    distance = stop.quote.line - max((match.last_line for match in warnings), default=0)
    was_brief = evidence.silence is not None and evidence.silence < _SHORTEST_HANG
    return warnings if 0 < distance <= room and not was_brief else []


def _blame(evidence: Evidence) -> Culprit | None:
    timeouts = evidence.testimony if evidence.has_timeout else []
    stops = evidence.standing(_LOADER_TIMEOUT, launchers.TIME_LIMIT, *launchers.CANCELLED)
    stop = min((*timeouts, *stops), key=lambda match: match.quote.line, default=None)
    warnings = _last_words(evidence, stop) if stop else []
    if not (stop and warnings):
        return None
    ranks = evidence.writers([stop] if stop.kind is _LOADER_TIMEOUT else warnings)
    if stop.kind.is_witness:  # A rank that went on to wait for the others did not hang at its fork.
        ranks = ranks & evidence.silent_rank
        if not ranks:
            return None
    seconds = evidence.silence
    return Culprit(
        Tier.ORIGIN if stop.kind is _LOADER_TIMEOUT else Tier.TIMEOUT,
        [warnings[0], stop],
        ranks if len(ranks) == 1 else (),  # Of several, one hung child is enough to stop them all.
        ["data-loader" if stop.kind is _LOADER_TIMEOUT else "workers"],
        {"runtime": warnings[0].detail, "silence": duration(seconds) if seconds else ""},
    )


RULE = EndingRule(
    "fork-deadlock",
    "a fork warning, then silence until a timeout",
    "the one rank that forked",
    (_WARNING, _LOADER_TIMEOUT),
    _blame,
    _LINES,
    next_step(
        "forkguard run -- YOUR COMMAND    names the fork and the child's line while it hangs"
    ),
    is_problem=True,
)
