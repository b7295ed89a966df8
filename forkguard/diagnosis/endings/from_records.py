"""The ending of a run: its records as evidence, weighed against the report's findings."""

from __future__ import annotations

import math
import signal
from typing import Iterator, Sequence

from forkguard.catalogue import threads
from forkguard.diagnosis.endings.account import account
from forkguard.diagnosis.endings.evidence import CHILD_DEATH, Evidence
from forkguard.diagnosis.endings.kinds import RULES
from forkguard.diagnosis.endings.model import Ending, Tier, ending_of
from forkguard.diagnosis.endings.roster import FINISHED, UNRECORDED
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
_CORRUPTS = "fork-corrupts-memory"  # It ends nothing by itself.
_FAULTS = (signal.SIGSEGV, signal.SIGBUS)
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
    stopped = end.stopped if end and end.stopped else math.inf
    is_chosen = end and end.is_chosen
    return [e for e in fate.main.file.ends.exceptions if e.time < stopped and not is_chosen]


def _death(fate: Fate, end: End, size: int, has_unrecorded: bool) -> Match:
    """`run` does not see the output, in which a witness would say that it had timed out."""
    is_python = fate.main.header.is_python
    is_unclear = end.signal == signal.SIGABRT or (end.status == 1 and not end.is_chosen)
    may_have_timed_out = is_unclear and size > 1 and is_python and fate.main.file.has_job_library
    is_fault = end.signal in _FAULTS  # A core dump takes time, in which the launcher may stop it.
    is_interrupted = any(e.name == "KeyboardInterrupt" for e in fate.main.file.ends.exceptions)
    holds = {
        "stopped": is_interrupted or (end.stopped and end.stopped < end.time and not is_fault),
        "may-be-witness": may_have_timed_out or (has_unrecorded and not end.signal),
        "unasked": end.signal == signal.SIGTERM and size > 1 and not end.stopped,
        "native": not is_python,
    }
    match = _match(launchers.RECORDED_DEATH, end.time, fate.rank, _how(end))
    return match._replace(conditions=frozenset(name for name in holds if holds[name]))


def _first_trouble(fates: Fates) -> float:
    """Return when a rank first lost a peer, or mpirun stopped it over a missing MPI_Finalize."""
    if fates.job and (fates.job.stopped or fates.job.signal):
        return 0.0
    in_mpi = (
        fate.end
        for fate in fates.ranks
        if fate.main.file.has_job_library and "torch" not in fate.main.header.launchers
    )
    times = [end.stopped for end in in_mpi if end and end.stopped]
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
            yield _death(fate, end, len(fates.ranks), bool(gone))
        elif end:
            conditions = frozenset(
                ["early"] * (end.time < trouble) + ["mpi"] * (not header.is_python)
            )
            yield _match(FINISHED, end.time, rank)._replace(conditions=conditions)


def _is_hang(finding: Finding) -> bool:
    is_waiting = finding.fork and finding.fork.first.action == "logged"
    return bool(finding.stall or (finding.problem == threads.DEADLOCK and is_waiting))


def _has_ended_job(finding: Finding, ending: Ending, exceptions: set[str]) -> bool:
    event = finding.fork.first if finding.fork else None
    is_death = ending.tier <= Tier.DEATH
    is_related = not (finding.ranks and ending.ranks) or bool({*finding.ranks} & {*ending.ranks})
    if finding.stall and finding.stall.outcome == "ended":  # Then the deaths are forkguard's doing.
        is_gone = any(entry.state in ("dead", "exited-early") for entry in finding.stall.missing)
        return not (is_gone and is_death and is_related) or ending.kind == "rank-exited-early"
    if _is_hang(finding):
        return not is_death
    if event and not finding.trip and (event.action == "refused" or event.problem == "fork-enomem"):
        return is_related and bool(exceptions & {"UnsafeForkError", "OSError"})
    if event and event.action == "logged" and (finding.assumed or event.problem == _CORRUPTS):
        return False
    return not is_death or (is_related and ending.kind in (*_EFFECTS, finding.problem))


def _unexplained(fates: Fates) -> Iterator[Match]:
    """The command failed, and no rank did: a launcher's own error, or a later step of a script."""
    if fates.job:
        yield _match(launchers.RECORDED_DEATH, fates.job.time, None, _how(fates.job))


def ending_of_run(fates: Fates, findings: Sequence[Finding]) -> Ending | None:
    matches = Matches(most_per_kind=math.inf)
    for found in (_matches(fates), _unexplained(fates)):
        matches.add(found, 0)
        ending = account(Evidence(matches, is_complete=True, is_recorded=True))
        if ending:
            break
    if not ending:
        return None
    errors = [finding for finding in findings if finding.severity == "error"]
    raised = [exception for fate in fates.ranks for exception in _exceptions(fate)]
    for finding in sorted(errors, key=_is_hang):
        if _has_ended_job(finding, ending, {exception.name for exception in raised}):
            return ending_of(finding, ending.witnesses)
    return ending._replace(source=next((e.source for e in raised if e.where == ending.where), None))
