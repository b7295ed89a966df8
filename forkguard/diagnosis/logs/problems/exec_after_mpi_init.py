"""A rank restarted itself by exec. MPI_Init then fails, or the job hangs without a message."""

from __future__ import annotations

from typing import Iterator

from forkguard.catalogue.terms import headline, why
from forkguard.diagnosis.logs.candidates import Candidate, LogProblem
from forkguard.diagnosis.logs.matches import Matches, total
from forkguard.diagnosis.logs.problems import mpi_init_failed, stall
from forkguard.diagnosis.logs.programs import (
    environment,
    job,
    labels,
    launchers,
    tracebacks,
)

_ID = "exec-after-mpi-init"
_NEXT_STEP = "forkguard run -- YOUR COMMAND    names the restart's line and rank"
_MAX_CHECKED, _CLOSING_LINES = 64, 3

_LINES = (
    headline("the job went silent after a rank restarted itself by exec", "went-silent"),
    headline("a rank restarted itself by exec after MPI_Init", "failed-again"),
    why("If MPI had started, the job hangs, often with no stall warning.", "went-silent"),
    why("The log shows a restart, followed by a failure in MPI_Init.", "failed-again"),
)


def _silent_restarts(matches: Matches) -> Iterator[Candidate]:
    activity = (job.PROGRESS, job.FINISH, tracebacks.EXCEPTION, *launchers.DEATHS)
    execs = [m for m in matches.of(job.EXEC)[-_MAX_CHECKED:] if not matches.after(m, *activity)]
    if not execs:
        return
    has_hung = matches.has(*launchers.SCHEDULER_KILLS, *launchers.CANCELLED, stall.WARNING)
    lines_after = matches.last_lines[execs[-1].quote.file] - execs[-1].last_line
    if has_hung or lines_after <= _CLOSING_LINES:
        yield Candidate(
            _ID,
            execs,
            labels.writers(matches, execs),
            total(execs),
            is_fatal=has_hung,
            is_error=has_hung,
            conditions=frozenset({"went-silent"}),
            next_step=_NEXT_STEP,
        )


def _find(matches: Matches) -> Iterator[Candidate]:
    failures = matches.of(mpi_init_failed.FAILURE)
    if restarts := mpi_init_failed.earlier_restarts(matches):
        ranks = labels.failed_ranks(matches, failures, "exit")
        conditions = frozenset({"failed-again"})
        yield Candidate(
            _ID, restarts, ranks, len(ranks) or 1, conditions=conditions, next_step=_NEXT_STEP
        )
    elif not failures and matches.has(environment.MPI, environment.OPEN_MPI):
        yield from _silent_restarts(matches)


PROBLEM = LogProblem((), _find, _LINES, is_fatal_when_announced=True)
