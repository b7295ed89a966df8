"""Which ranks died and how, as launchers, schedulers and the surviving ranks report it."""

from __future__ import annotations

import functools
import re
import signal
from typing import Collection, Iterable, NamedTuple, Sequence

from forkguard.diagnosis.logs.matches import Kind, Match, Matches
from forkguard.diagnosis.logs.programs import job
from forkguard.diagnosis.logs.signatures import GAP, RANK, Signature

_SIGNAL_WORDS = {
    "Killed": signal.SIGKILL,
    "OutOfMemory": signal.SIGKILL,
    "Terminated": signal.SIGTERM,
    "Interrupt": signal.SIGINT,
    "Aborted": signal.SIGABRT,
    "Segmentation": signal.SIGSEGV,
    "Bus": signal.SIGBUS,
    "Illegal": signal.SIGILL,
    "Floating": signal.SIGFPE,
}
_SIGNAL_WORD = "|".join(_SIGNAL_WORDS)
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_TORCHRUN_ENTRY = rf"""(?<!_)rank: {RANK} (?:\(local_rank: (\d{{1,7}})\))? exitcode:
    (?P<detail>-?\d{{1,3}})"""

# The detail of a death is the launcher's word or number for it: see exit_of.
_death = functools.partial(Signature, is_final=True)
_last_word = functools.partial(Signature, is_final=True, ends_launch=True)
DEATHS = (
    RECORDED_DEATH := Kind(is_final=True),
    _last_word(
        "noticed that process rank|exited on signal",
        rf"noticed that process rank {RANK} {GAP} exited on (?P<detail>signal \d{{1,2}})",
    ),
    _last_word(
        "Process name:",
        rf"""Process name: (?:\[\[\d+,\d+\], | \[[\w@.-]+,)? {RANK} \]*
        Exit code: (?P<detail>\d{{1,3}})""",
    ),
    SRUN_DEATH := _death(
        "srun: error:",
        rf"""srun: error: [^\0]{{0,80}}? tasks? (?P<ranks>[\d,-]{{1,2000}}):
        (?P<detail>Exited (?:with exit code \d{{1,3}})? | {_SIGNAL_WORD})""",
    ),
    ROOT_CAUSE := _last_word(
        "first observed failure", rf"observed failure {GAP} {_TORCHRUN_ENTRY}"
    ),
    TORCHRUN_ENTRY := _death("exitcode  :|exitcode :", _TORCHRUN_ENTRY),
    # torchrun prints this before its table, and also before a restart. It has only a local rank.
    TORCHRUN_FAILED := _last_word(
        "failed (exitcode:", r"failed \(exitcode: (?P<detail>-?\d{1,3})\) local_rank: (\d{1,4}) \("
    ),
    HYDRA_DEATH := _death(
        "BAD TERMINATION",
        rf"""BAD TERMINATION OF [^\0]{{0,50}}? (?:RANK {RANK})? PID {GAP}
        (?P<detail>(?:SIGNAL|CODE): \d{{1,3}})""",
    ),
    _death("EXIT STRING", r"EXIT STRING: [A-Za-z]{1,40} \((?P<detail>signal \d{1,2})\)"),
    # horovodrun, DeepSpeed, Lightning, torch.multiprocessing and Cray's PALS
    _death(
        "exit with status code", rf"Process {RANK} exit with status code (?P<detail>\d{{1,3}})\."
    ),
    _DEEPSPEED_DEATH := _last_word(
        "exits with return code", r"exits with return code = (?P<detail>-?\d{1,3})"
    ),
    # These two count the processes of one host. That number is their field.
    LIGHTNING_DEATH := _death(
        "Child process with PID",
        r"""(?:\[rank: (\d{1,4})\])? Child process with PID \d+ terminated with code
        (?P<detail>-?\d{1,3})\.""",
    ),
    SPAWN_DEATH := _death(
        "terminated with signal SIG",
        r"(?:process (\d{1,4}))? terminated with signal (?P<detail>SIG(?:KILL|TERM|SEGV|ABRT|BUS))",
    ),
    _death(
        "died from signal|exited with code",
        rf"(?m)(?:^|: )rank {RANK} (?:died from|exited with) (?P<detail>(?:signal|code) \d{{1,3}})",
        keeps_spaces=True,
    ),
    # A shell prints this for its own command, so the line's label is the rank.
    SHELL_DEATH := _death(
        "Killed|Segmentation fault|Aborted (core|Bus error|Illegal instruction|Floating point exc",
        rf"(?m)^(?:\S+: line \d+: +\d+ )?(?P<detail>{_SIGNAL_WORD})(?<!Terminated|.Interrupt)"
        r"(?: fault| error| instruction| point exception)?(?: +\(core dumped\)|  |\s*$)",
        keeps_spaces=True,
    ),
)
# A rank that prints one of these only saw another rank go away.
PEER_LOST = (
    Signature(
        "mca_btl_tcp_frag|unexpectedly disconnected|has lost communication|has been shut down"
        "|Communication error with|MPI_ERR_PROC_FAILED",
        rf"""(?:readv|writev) (?:failed|error) [^\0]{{0,40}}? (?:Connection reset|Broken pipe)
        | peer process has unexpectedly disconnected | (?:ORTE|PRTE) has lost communication
        | Horovod has been shut down | Communication error with rank {RANK}
        | MPI_ERR_PROC_FAILED""",
        is_witness=True,
    ),
    NCCL_PEER_LOST := Signature(
        "remote process exited|by remote peer",
        """remote process exited or there was a network error
        | Connection (?:closed|reset) by remote peer""",
        is_witness=True,
    ),
    Signature(
        "gloo/transport|MPID|MPIR_",
        r"(?:gloo/transport|MPID|MPIR_) [^\0]{0,120}? (?:(?:closed|reset) by peer|socket closed)",
        from_each_rank="gloo/transport",
        is_witness=True,
    ),
    Signature(
        # The host of torch's store is gone.
        "Failed to recv, got 0|RendezvousConnectionError|got error: Connection reset",
        r"""(?:Error|got error): Failed to recv, got 0 | RendezvousConnectionError:
        | got error: Connection reset""",
        is_witness=True,
    ),
)
SCHEDULER_KILLS = (
    TIME_LIMIT := _death(
        "DUE TO TIME LIMIT|job killed: walltime|TERM_RUNLIMIT|exception type=timeout"
    ),
    PREEMPTION := _death("DUE TO PREEMPTION|DUE TO JOB REQUEUE"),
)
SIGNATURES = (
    *(kind for kind in DEATHS if isinstance(kind, Signature)),
    *PEER_LOST,
    *SCHEDULER_KILLS,
    SLURM_CANCELLED := _death("CANCELLED AT"),
    REQUEUED := _last_word("DUE TO PREEMPTION|DUE TO JOB REQUEUE|DUE TO NODE FAIL"),
    SPAWN_EXCEPTION := Signature(
        "with the following error", r"-- Process (\d{1,4}) terminated with the"
    ),
    _STOPPING := Signature("closing signal|Killing subprocess"),
    INTERRUPTED := Signature("KeyboardInterrupt|^C", is_clue=True),
    # After one of these, the launcher itself kills the ranks that are left.
    _CLEAN_UP := Signature(
        "Terminating StepId|Terminating job step|Job step aborted|forcefully exiting via"
        "|Forcefully terminating all"
    ),
    TORCHRUN := Signature(
        "torch.distributed.elastic|torch/distributed/elastic|torchrun"
        "|torch/distributed/run.py|torch.distributed.run|for each process to be 1"
        "|elastic/errors.html|received by PID",
        is_clue=True,
    ),
    TORCHRUN_PID := Signature(
        "closing signal|(pid: ",
        r"(?:Sending process | (?:_rank|exitcode): -?\d+ \(pid:) (?P<detail>\d{1,9}) [c)]",
    ),
)
CANCELLED = (SLURM_CANCELLED, INTERRUPTED)


class Exit(NamedTuple):
    signal: int = 0
    status: int = 0


def exit_of(death: Match) -> Exit:
    text = death.detail
    if text in _SIGNAL_WORDS or text in signal.Signals.__members__:
        return Exit(_SIGNAL_WORDS.get(text) or signal.Signals[text])
    number = int(re.sub(r"\D", "", text) or 1)
    is_wait_status = text.startswith("CODE") and number in (6, 9, 11, 15)  # as Hydra prints it
    if is_wait_status or text.lower().startswith(("signal", "-")):
        return Exit(number)
    return Exit(number - 128) if 128 < number < 160 else Exit(status=number)


def death_type(death: Match) -> str:
    """Return abort, segfault, kill, signal (any other), or exit."""
    number = exit_of(death).signal
    names = {signal.SIGABRT: "abort", signal.SIGSEGV: "segfault", signal.SIGKILL: "kill", 0: "exit"}
    return names.get(number, "signal")


def is_torchrun(matches: Matches) -> bool:
    return matches.has(TORCHRUN, TORCHRUN_FAILED, TORCHRUN_ENTRY)


def has_inner_launcher(matches: Matches) -> bool:
    """Whether a label such as srun's may stand for a host's launcher, and not for a rank."""
    ranks = matches.of(job.NCCL_RANK)
    size = max((int(match.detail) for match in ranks), default=0)
    is_mislabelled = any(
        int(match.detail) == size and match.rank not in (None, *match.named_ranks)
        for match in ranks
    )
    return (
        is_torchrun(matches)
        or is_mislabelled
        or matches.has(SPAWN_DEATH, SPAWN_EXCEPTION, _DEEPSPEED_DEATH)
    )


def first_lines(matches: Iterable[Match]) -> dict[str, int]:
    """By file."""
    return {m.quote.file: m.quote.line for m in sorted(matches, key=lambda m: -m.quote.line)}


def stopping_lines(matches: Matches) -> dict[str, int]:
    """Where each file's launcher begins to stop the ranks that are left."""
    return first_lines(matches.of(_STOPPING, _CLEAN_UP))


def rank_deaths(matches: Matches) -> list[Match]:
    """Return the deaths in their order. Around a launcher, srun's tasks are nodes and not ranks."""
    is_nested, has_table = has_inner_launcher(matches), matches.has(ROOT_CAUSE)
    deaths = [
        death._replace(named_ranks=(death.rank,))
        if death.kind is SHELL_DEATH and death.rank is not None and not is_nested
        else death
        for death in matches.of(*DEATHS)
        if not (death.kind is SRUN_DEATH and is_nested)
        and not (death.kind is TORCHRUN_FAILED and has_table)
    ]
    return sorted(deaths, key=lambda death: (death.kind is not ROOT_CAUSE, death.quote.line))


def is_stop(death: Match) -> bool:
    """Whether the rank was told to stop. Records know that for any signal or status."""
    return exit_of(death).signal in _STOP_SIGNALS or "stopped" in death.conditions


def unforced_deaths(matches: Matches) -> list[Match]:
    """Leave out the ranks that were told to stop, or that the launcher killed as it cleaned up."""
    since = first_lines(matches.of(_CLEAN_UP, SLURM_CANCELLED, *SCHEDULER_KILLS))
    is_one_of_many = len(matches.of(HYDRA_DEATH)) > 1  # Intel MPI lists the ranks that it killed.

    def is_forced(death: Match) -> bool:
        number = exit_of(death).signal
        if is_stop(death):
            return True
        if death.kind is HYDRA_DEATH and is_one_of_many:
            return number == signal.SIGKILL
        is_late = death.quote.line > since.get(death.quote.file, death.quote.line)
        is_first = death.kind in (ROOT_CAUSE, TORCHRUN_FAILED)
        return is_late and not is_first and number in (0, signal.SIGKILL)

    return [death for death in rank_deaths(matches) if not is_forced(death)]


def first_deaths(matches: Matches) -> list[Match]:
    """Return the first death in each log of a rank that was no witness."""
    firsts: dict[str, Match] = {}
    witnesses = {match.rank for match in matches.where(lambda kind: kind.is_witness)}
    for death in unforced_deaths(matches):
        if not (death.named_ranks and witnesses.issuperset(death.named_ranks)):
            firsts.setdefault(death.quote.file, death)
    return list(firsts.values())


def writers(matches: Matches, messages: Sequence[Match]) -> tuple[int, ...]:
    certain = {match.rank for match in messages if match.is_rank_global}
    ranks = certain if certain and is_torchrun(matches) else {match.rank for match in messages}
    return tuple(sorted(rank for rank in ranks if rank is not None))


def failed_ranks(matches: Matches, messages: Sequence[Match], expected: str) -> tuple[int, ...]:
    """Return the ranks that wrote the messages, or else those whose death_type is `expected`."""
    ranks = writers(matches, messages)
    if ranks and (any(match.is_rank_global for match in messages) or not is_torchrun(matches)):
        return ranks
    deaths = rank_deaths(matches) if expected == "abort" else first_deaths(matches)
    dead = {rank for death in deaths if death_type(death) == expected for rank in death.named_ranks}
    return tuple(sorted(dead)) or ranks


def has_advanced(progress: Match, event: Match) -> bool:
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
    if has_finished and not matches.after(last, *DEATHS, *PEER_LOST, *SCHEDULER_KILLS):
        return True
    return any(
        has_advanced(progress, last) and (ranks is None or progress.rank in ranks)
        for progress in matches.after(last, job.PROGRESS)
    )
