"""Which ranks died and how, as launchers, schedulers and the surviving ranks report it."""

from __future__ import annotations

import re
from typing import Collection, Sequence

from forkguard.diagnosis.logs.matches import Match, Matches
from forkguard.diagnosis.logs.programs import job
from forkguard.diagnosis.logs.signatures import GAP, RANK, Signature

DEATHS = (
    Signature(
        "noticed that process rank|exited on signal",
        rf"noticed that process rank {RANK} {GAP} exited on (?P<detail>signal \d{{1,2}})",
    ),
    Signature(
        "Process name:",
        rf"Process name: (?:\[\[\d+,\d+\], | \[[\w@.-]+,)? {RANK} \]* Exit code: (?P<detail>\d)",
    ),
    Signature(
        "srun: error:",
        r"""srun: error: [^\0]{0,80}? tasks? (?P<ranks>[\d,-]{1,2000}):
        (?P<detail>Exited|Aborted|Segmentation|Killed|Out Of Memory|Bus error)""",
    ),
    Signature(
        "first observed failure",
        rf"first observed failure {GAP} (?<!_)rank: {RANK} {GAP} exitcode: (?P<detail>-?\d+)",
    ),
    Signature(
        "BAD TERMINATION",
        rf"""BAD TERMINATION OF [^\0]{{0,50}}? = (?:RANK {RANK})? PID {GAP}
        (?P<detail>(?:SIGNAL|CODE): \d+)""",
    ),
)
# A rank that prints one of these only saw another rank go away.
PEER_LOST = (
    Signature(
        "mca_btl_tcp_frag|unexpectedly disconnected|has lost communication|has been shut down"
        "|remote process exited|by remote peer|Communication error with|MPI_ERR_PROC_FAILED",
        rf"""(?:readv|writev) (?:failed|error) [^\0]{{0,40}}? (?:Connection reset|Broken pipe)
        | peer process has unexpectedly disconnected | (?:ORTE|PRTE) has lost communication
        | Horovod has been shut down | remote process exited or there was a network error
        | Connection (?:closed|reset) by remote peer | Communication error with rank {RANK}
        | MPI_ERR_PROC_FAILED""",
    ),
    Signature(
        "gloo/transport|MPID|MPIR_",
        r"(?:gloo/transport|MPID|MPIR_) [^\0]{0,120}? (?:(?:closed|reset) by peer|socket closed)",
    ),
)
SIGNATURES = (
    *DEATHS,
    *PEER_LOST,
    OOM_KILL := Signature("oom-kill|oom_kill|OOMKilled", r"[1-9]\d* oom[-_]kill event | OOMKilled"),
    SCHEDULER_KILL := Signature(
        "DUE TO TIME LIMIT|DUE TO PREEMPTION|job killed: walltime|TERM_RUNLIMIT"
    ),
    CANCELLED := Signature("CANCELLED AT|KeyboardInterrupt|^C", is_clue=True),
    TORCHRUN := Signature(
        "torch.distributed.elastic|torch/distributed/elastic|torchrun", is_clue=True
    ),
)

_DEATH_TYPES = {
    "abort": r"signal6|Aborted|-6|SIGNAL:6|CODE:(?:6|134)",
    "segfault": r"signal11|Segmentation|-11|SIGNAL:11|CODE:(?:11|139)",
    "kill": r"signal9|Killed|OutOfMemory|-9|SIGNAL:9|CODE:(?:9|137)",
    "terminated": r"signal(?:2|15)|-15|-2|SIGNAL:(?:2|15)|CODE:(?:15|143)",
    "signal": r"signal\d+|Buserror|-\d+|SIGNAL:\d+",
}


def death_type(death: Match) -> str:
    """Return a key of _DEATH_TYPES, or "exit" for an exit with an error status."""
    return next(
        (name for name, how in _DEATH_TYPES.items() if re.fullmatch(how, death.detail)), "exit"
    )


def _rank_deaths(matches: Matches) -> list[Match]:
    """Around torchrun, srun's tasks are nodes and not ranks. Only srun's detail has no number."""
    is_nested = matches.has(TORCHRUN)
    return [death for death in matches.of(*DEATHS) if not (is_nested and death.detail.isalpha())]


def first_deaths(matches: Matches) -> list[Match]:
    """Return the first death that each log's launcher reports. It kills the other ranks itself."""
    firsts: dict[str, Match] = {}
    witnesses = {match.rank for match in matches.of(*PEER_LOST)}
    for death in sorted(_rank_deaths(matches), key=lambda death: death.quote.line):
        is_witness = death.named_ranks and witnesses.issuperset(death.named_ranks)
        if death_type(death) != "terminated" and not is_witness:
            firsts.setdefault(death.quote.file, death)
    return list(firsts.values())


def writers(matches: Matches, messages: Sequence[Match]) -> tuple[int, ...]:
    certain = {match.rank for match in messages if match.is_rank_global}
    ranks = certain if certain and matches.has(TORCHRUN) else {match.rank for match in messages}
    return tuple(sorted(rank for rank in ranks if rank is not None))


def failed_ranks(matches: Matches, messages: Sequence[Match], expected: str) -> tuple[int, ...]:
    """Return the ranks that wrote the messages, or else those whose death_type is `expected`."""
    ranks = writers(matches, messages)
    if ranks and (any(match.is_rank_global for match in messages) or not matches.has(TORCHRUN)):
        return ranks
    deaths = _rank_deaths(matches) if expected == "abort" else first_deaths(matches)
    dead = {rank for death in deaths if death_type(death) == expected for rank in death.named_ranks}
    return tuple(sorted(dead)) or ranks


def _has_advanced(progress: Match, event: Match) -> bool:
    """Buffered output can appear late, so one line of progress right after proves nothing."""
    if progress.quote.line > event.last_line:
        return progress.times > 1
    return progress.last_line > event.last_line + 1


def job_continued(
    matches: Matches,
    messages: Sequence[Match],
    ranks: Collection[int | None] | None,
    missing: Collection[int] = (),
) -> bool:
    """Whether after the messages the job finished, or one of `ranks` (None: any) made progress.

    The finish of a rank in `missing` does not count, since the others may be waiting for it.
    """
    last = max(messages, key=lambda match: match.last_line)
    has_finished = any(finish.rank not in missing for finish in matches.after(last, job.FINISH))
    if has_finished and not matches.after(last, *DEATHS, *PEER_LOST, SCHEDULER_KILL, OOM_KILL):
        return True
    return any(
        _has_advanced(progress, last) and (ranks is None or progress.rank in ranks)
        for progress in matches.after(last, job.PROGRESS)
    )
