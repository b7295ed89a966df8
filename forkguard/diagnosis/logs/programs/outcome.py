"""Which ranks died and how, and whether the job went on, by its launcher's messages."""

from __future__ import annotations

import re
import signal
from typing import Collection, NamedTuple, Sequence

from forkguard.diagnosis.logs.matches import Match, Matches, first_lines
from forkguard.diagnosis.logs.programs import job, launchers

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Exit(NamedTuple):
    signal: int = 0
    status: int = 0


def exit_of(death: Match) -> Exit:
    text = death.detail
    if text in launchers.SIGNAL_WORDS or text in signal.Signals.__members__:
        return Exit(launchers.SIGNAL_WORDS.get(text) or signal.Signals[text])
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
    return matches.has(launchers.TORCHRUN, launchers.TORCHRUN_FAILED, launchers.TORCHRUN_ENTRY)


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
        or matches.has(launchers.SPAWN_DEATH, launchers.SPAWN_EXCEPTION, launchers.DEEPSPEED_DEATH)
    )


def stopping_lines(matches: Matches) -> dict[str, int]:
    """Where each file's launcher begins to stop the ranks that are left."""
    return first_lines(matches.of(launchers.STOPPING, launchers.CLEAN_UP))


def rank_deaths(matches: Matches) -> list[Match]:
    """Return the deaths in their order. Around a launcher, srun's tasks are nodes and not ranks."""
    is_nested, has_table = has_inner_launcher(matches), matches.has(launchers.ROOT_CAUSE)
    deaths = [
        death._replace(named_ranks=(death.rank,))
        if death.kind is launchers.SHELL_DEATH and death.rank is not None and not is_nested
        else death
        for death in matches.of(*launchers.DEATHS)
        if not (death.kind is launchers.SRUN_DEATH and is_nested)
        and not (death.kind is launchers.TORCHRUN_FAILED and has_table)
    ]
    return sorted(
        deaths, key=lambda death: (death.kind is not launchers.ROOT_CAUSE, death.quote.line)
    )


def is_stop(death: Match) -> bool:
    """Whether the rank was told to stop. Records know that for any signal or status."""
    return exit_of(death).signal in _STOP_SIGNALS or "stopped" in death.conditions


def unforced_deaths(matches: Matches) -> list[Match]:
    """Leave out the ranks that were told to stop, or that the launcher killed as it cleaned up."""
    since = first_lines(matches.of(launchers.CLEAN_UP, *launchers.SCHEDULER_STOPS))
    # Intel MPI lists the ranks that it killed.
    is_one_of_many = len(matches.of(launchers.HYDRA_DEATH)) > 1

    def is_forced(death: Match) -> bool:
        number = exit_of(death).signal
        if is_stop(death):
            return True
        if death.kind is launchers.HYDRA_DEATH and is_one_of_many:
            return number == signal.SIGKILL
        is_late = death.quote.line > since.get(death.quote.file, death.quote.line)
        is_first = death.kind in (launchers.ROOT_CAUSE, launchers.TORCHRUN_FAILED)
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
    if has_finished and not matches.after(
        last, *launchers.DEATHS, *launchers.PEER_LOST, *launchers.SCHEDULER_KILLS
    ):
        return True
    return any(
        has_advanced(progress, last) and (ranks is None or progress.rank in ranks)
        for progress in matches.after(last, job.PROGRESS)
    )
