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
_LINES_FOR_EACH_WARNING, _OTHER_LINES = 3, 12
_SHORTEST_HANG = 600  # seconds

_LINES = (
    headline("the job went silent after {who} forked with threads running"),
    why("That warning is common in healthy jobs, but here all progress stops at it."),
    why("The last line is {silence} older than the stop."),
    why("A deadlock in the child is likely. The log does not prove it."),
    no_help("a longer time limit or timeout"),
)


def _is_last_before(warnings: list[Match], stop: Match) -> bool:
    last = max(match.last_line for match in warnings)
    allowed = _OTHER_LINES + _LINES_FOR_EACH_WARNING * len(warnings)
    traceback_lines = (
        0 if stop.kind in (*launchers.SCHEDULER_KILLS, launchers.SLURM_CANCELLED) else 40
    )
    return 0 < stop.quote.line - last <= allowed + traceback_lines


def _blame(evidence: Evidence) -> Culprit | None:
    timeouts = evidence.testimony if evidence.has_timeout else []
    stops = evidence.standing(_LOADER_TIMEOUT, launchers.TIME_LIMIT, *launchers.CANCELLED)
    stop = min((*timeouts, *stops), key=lambda match: match.quote.line, default=None)
    if not stop:
        return None
    steps = [
        m.last_line for m in evidence.matches.of(job.PROGRESS) if m.quote.file == stop.quote.file
    ]
    warnings = [
        match
        for match in evidence.standing(_WARNING)
        if match.quote.file == stop.quote.file and match.last_line > max(steps, default=0)
    ]
    if stop in timeouts:  # A rank that went on to wait for the others did not hang at its fork.
        warnings = [m for m in warnings if evidence.writer(m) not in (None, *evidence.witnesses)]
    seconds = evidence.silence
    if not (warnings and _is_last_before(warnings, stop)) or (
        seconds is not None and seconds < _SHORTEST_HANG
    ):
        return None
    ranks = evidence.writers(warnings)
    # If several have forked, one hung child is enough to stop them all.
    is_named = len(ranks) == 1 and (stop not in timeouts or ranks == evidence.silent_rank())
    if stop in timeouts and not is_named:
        return None
    values = {"runtime": warnings[0].detail, "silence": duration(seconds) if seconds else ""}
    return Culprit(
        Tier.TIMEOUT, [warnings[0], stop], ranks if is_named else (), ["workers"], values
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
