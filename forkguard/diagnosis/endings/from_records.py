"""The ending of a run: its records as evidence, weighed against the report's findings."""

from __future__ import annotations

import signal
from typing import Iterator, Sequence

from forkguard.catalogue import calls, threads
from forkguard.diagnosis.endings.account import account
from forkguard.diagnosis.endings.evidence import CHILD_DEATH, FINISHED, UNRECORDED, Evidence
from forkguard.diagnosis.endings.kinds import RULES
from forkguard.diagnosis.endings.model import Ending, Tier, ending_of
from forkguard.diagnosis.fates import Fate, Fates
from forkguard.diagnosis.logs.matches import Kind, Match, Matches
from forkguard.diagnosis.logs.programs import job, launchers, tracebacks
from forkguard.diagnosis.logs.reader.lines import Line
from forkguard.diagnosis.logs.reader.quotes import Quote
from forkguard.diagnosis.logs.reader.rank_text import RankText
from forkguard.diagnosis.model import Finding
from forkguard.records.ends import End, Raised

_SIGNATURES = [
    *launchers.PEER_LOST,
    launchers.SPAWN_DEATH,
    *(signature for rule in RULES for signature in rule.signatures),
]
_FAULTS = (signal.SIGSEGV, signal.SIGBUS)
_HANGS = ("stall", threads.DEADLOCK)
# The kinds of ending that follow from a fatal fork, a restart or a mismatch.
_EFFECTS = ("rank-segfault", "rank-exited-early", "loader-worker-killed")


def _match(kind: Kind, time: float, rank: int | None, detail: str = "") -> Match:
    """Microseconds stand for line numbers."""
    order = round(time * 1e6)
    named = () if rank is None else (rank,)
    return Match(kind, Quote("", order), order, rank, True, named, detail)


def _how(end: End) -> str:
    return f"signal{end.signal}" if end.signal else str(end.status)


def _of_exception(raised: Raised, rank: int | None) -> Iterator[Match]:
    text, innermost = f"{raised.name}: {raised.message or '?'}", raised.innermost
    kind = tracebacks.kind_of(text, innermost.file if innermost else "")
    match = _match(kind or Kind(), raised.time, rank, raised.name)._replace(
        named_ranks=(),
        where=raised.where,
        conditions=frozenset([tracebacks.HAS_SEQUEL] * raised.has_sequel),
        fields=(innermost.function if innermost else "?",),
    )
    yield match
    lines = RankText("", [Line(match.last_line, part, rank, True) for part in text.split("\n")])
    for signature in _SIGNATURES if raised.message else ():
        yield from signature.find(lines)


def _exceptions(fate: Fate) -> list[Raised]:
    """Leave out one that the job caught, or that was raised after it was told to stop."""
    end = fate.end
    if end and not (end.has_failed or end.stopped):
        return []
    stopped = end.stopped if end and end.stopped else float("inf")
    is_chosen = end and end.is_chosen
    return [e for e in fate.main.file.ends.exceptions if e.time < stopped and not is_chosen]


def _death(fate: Fate, end: End, fates: Fates) -> Match:
    """`run` does not see the output, in which a witness would say that it had timed out."""
    is_python, size = fate.main.header.is_python, len(fates.ranks)
    is_unclear = end.signal == signal.SIGABRT or (end.status == 1 and not end.is_chosen)
    has_unseen_death = not end.signal and any(other.is_unrecorded for other in fates.ranks)
    is_fault = end.signal in _FAULTS  # A core dump takes time, in which the launcher may stop it.
    is_interrupted = any(e.name == "KeyboardInterrupt" for e in fate.main.file.ends.exceptions)
    holds = {
        "stopped": is_interrupted or (end.stopped and end.stopped < end.time and not is_fault),
        "may-be-witness": (is_python and size > 1 and is_unclear and fate.main.file.has_job_library)
        or has_unseen_death,
        "unasked": end.signal == signal.SIGTERM and size > 1 and not end.stopped,
        "native": not is_python,
    }
    match = _match(launchers.RECORDED_DEATH, end.time, fate.rank, _how(end))
    return match._replace(conditions=frozenset(name for name in holds if holds[name]))


def _first_trouble(fates: Fates) -> float:
    """Return when a rank first lost a peer, or was stopped by a launcher that nobody stopped."""
    if fates.job and (fates.job.stopped or fates.job.signal):
        return 0.0
    times = [fate.end.stopped for fate in fates.ranks if fate.end and fate.end.stopped]
    times += [e.time for fate in fates.ranks for e in _exceptions(fate) if e.message]
    return min(times, default=0.0)


def _matches(fates: Fates) -> Iterator[Match]:
    trouble = _first_trouble(fates)
    if fates.job and fates.job.stopped:
        kind = launchers.TIME_LIMIT if fates.is_at_time_limit else launchers.SLURM_CANCELLED
        yield _match(kind, fates.job.stopped, None)
    gone = [fate.rank for fate in fates.ranks if fate.is_unrecorded]
    if gone and fates.job and fates.job.status - 128 in _FAULTS:  # srun exits as its worst task.
        rank = gone[0] if len(gone) == 1 else None
        yield _match(launchers.RECORDED_DEATH, fates.job.time, rank, _how(fates.job))
    for fate in fates.ranks:
        rank, end, header = fate.rank, fate.end, fate.main.header
        if header.world_size and rank is not None:
            yield _match(job.WORLD_SIZE, 0, None, str(header.world_size))
        for raised in _exceptions(fate):
            yield from _of_exception(raised, rank)
        for child in fate.main.file.ends.children:
            if child.signal and not child.stopped:
                death = _match(CHILD_DEATH, child.time, rank, _how(child))
                yield death._replace(fields=(child.forked_at or "",))
        if fate.is_unrecorded:
            yield _match(UNRECORDED, header.time, rank)
        elif end and (end.has_failed or end.stopped):
            yield _death(fate, end, fates)
        elif end:
            conditions = frozenset(["early"] * (end.time < trouble))
            yield _match(FINISHED, end.time, rank)._replace(conditions=conditions)


def _has_ended_job(finding: Finding, ending: Ending) -> bool:
    is_origin = ending.tier <= Tier.DEATH
    shares_ranks = not (finding.ranks and ending.ranks) or bool({*finding.ranks} & {*ending.ranks})
    if finding.stall and finding.stall.outcome == "ended":
        return not (is_origin and shares_ranks and ending.kind != "rank-exited-early")
    if finding.problem in _HANGS:
        is_fatal = finding.fork and finding.fork.first.action in ("refused", "aborted")
        return bool(is_fatal and shares_ranks) or not is_origin
    if finding.problem in (ending.kind, calls.MISMATCH):
        return not is_origin or ending.kind in (*_EFFECTS, finding.problem)
    event = finding.fork.first if finding.fork else None
    if not event or (finding.assumed and event.action == "logged"):
        return False
    if event.action == "refused" or event.problem == "fork-enomem":
        return ending.summary.endswith(("UnsafeForkError", "OSError")) and shares_ranks
    is_fatal = event.action == "aborted" or event.problem != "fork-corrupts-memory"
    return is_fatal and (not is_origin or (ending.kind in _EFFECTS and shares_ranks))


def _unexplained(fates: Fates) -> Iterator[Match]:
    """The command failed, and no rank did: a launcher's own error, or a later step of a script."""
    if fates.job:
        yield _match(launchers.RECORDED_DEATH, fates.job.time, None, _how(fates.job))


def ending_of_run(fates: Fates, findings: Sequence[Finding]) -> Ending | None:
    matches = Matches()
    for found in (_matches(fates), _unexplained(fates)):
        matches.add(found, 0)
        ending = account(Evidence(matches, is_complete=not matches.has_dropped, is_recorded=True))
        if ending:
            break
    if not ending:
        return None
    errors = [finding for finding in findings if finding.severity == "error"]
    for finding in sorted(errors, key=lambda finding: finding.problem in _HANGS):
        if _has_ended_job(finding, ending):
            return ending_of(finding, ending.witnesses)
    raised = (e for fate in fates.ranks for e in fate.main.file.ends.exceptions)
    return ending._replace(source=next((e.source for e in raised if e.where == ending.where), None))
