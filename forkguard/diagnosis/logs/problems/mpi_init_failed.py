"""MPI_Init failed: in a spawned worker, after an exec, or for a reason that the log omits."""

from __future__ import annotations

from typing import Iterator

from forkguard.catalogue.terms import fix, headline, no_help, why
from forkguard.diagnosis.logs.candidates import (
    CHECK_THE_HOST,
    LIST_THE_FORKS,
    Candidate,
    LogProblem,
)
from forkguard.diagnosis.logs.matches import Match, Matches, first_place, from_same_rank, total
from forkguard.diagnosis.logs.programs import environment, job, labels, tracebacks
from forkguard.diagnosis.logs.signatures import Signature

FAILURE = Signature(
    "failed for some reason|occurred in MPI_Init|Fatal error in|Local abort before",
    r"""It looks like (?:orte_init|opal_init|MPI_INIT|MPI_Init|MPI runtime init) failed
    | An error occurred in MPI_Init | Fatal error in (?:P?MPI|internal)_Init (?!ialized)
    | Local abort before MPI_INIT""",
)
_ABORTED_PID = Signature("Local abort before", r":(?P<detail>\d+)\] Local abort before MPI_INIT")
_STARTED_TWICE = Signature("No permission", r"""Returned (?:value|") No permission"? \(-17\)""")
_WORKER_EXIT = Signature(
    "exited unexpectedly|BrokenProcessPool",
    r"DataLoader worker \(pid\(s\) [\d,]+\) exited unexpectedly | BrokenProcessPool:",
)

_LINES = (
    headline("a worker started MPI again, and failed", "in-worker"),
    why(
        "A spawned worker imports the main module again, and claims its parent's rank in MPI_Init.",
        "in-worker",
    ),
    why("The restarted program called MPI_Init a second time for its rank.", "after-exec"),
    why(
        "Open MPI says this when a rank starts MPI twice: in a child process, or after an exec.",
        "started-twice",
    ),
    why(
        "The log shows no child or exec, so the installation or the launch may be at fault.",
        "cause-unknown",
    ),
    fix(
        'move hvd.init() and the import of mpi4py.MPI under if __name__ == "__main__"',
        unless="after-exec cause-unknown",
    ),
    fix(
        "give children MPI4PY_RC_INITIALIZE=0, and no PMI, PMIX or OMPI variables",
        unless="after-exec cause-unknown",
    ),
    fix("use the fork start method, under forkguard run --workers server", "in-worker"),
    fix("num_workers=0 avoids the worker", "data-loader"),
    fix("restart the whole job by a loop around the launcher", "after-exec"),
    fix("check that the launcher and the job use the same MPI library", "cause-unknown"),
    no_help("RDMAV_FORK_SAFE and FI_EFA_FORK_SAFE: memory is not the cause", "in-worker"),
)


def _worker_messages(matches: Matches) -> list[Match]:
    return from_same_rank(matches.of(_WORKER_EXIT, environment.SPAWN), matches.of(FAILURE))


def earlier_restarts(matches: Matches) -> list[Match]:
    """Return the evidence that a rank which failed in MPI_Init had restarted itself by exec."""
    failures = matches.of(FAILURE)
    if not failures or matches.has(_WORKER_EXIT):
        return []
    failed, first = labels.writers(matches, failures), failures[0].quote
    hints = matches.of(job.EXEC) + [m for m in matches.of(job.RESTARTING) if m.rank in failed]
    if matches.has(_STARTED_TWICE):
        aborted = {match.detail for match in matches.of(_ABORTED_PID)}
        # exec keeps the pid, and a worker would have a new one.
        same_pids = [match for match in matches.of(job.PID) if match.detail in aborted]
        hints += matches.of(job.RESTARTING) or same_pids
    hints = [m for m in hints if m.quote.file != first.file or m.quote.line <= first.line]
    is_worker_likelier = hints and hints[0].kind is not job.EXEC and _worker_messages(matches)
    return [] if is_worker_likelier else hints


def _find(matches: Matches) -> Iterator[Candidate]:
    failures, workers = matches.of(FAILURE), _worker_messages(matches)
    if not failures:
        return
    if earlier_restarts(matches):
        reason = "after-exec"
    elif workers:
        reason = "in-worker"
    else:
        reason = "started-twice" if matches.has(_STARTED_TWICE) else "cause-unknown"
    is_loader = any("DataLoader" in match.quote.text for match in workers)
    ranks = labels.failed_ranks(matches, failures, "exit")
    yield Candidate(
        "mpi-init-failed",
        failures,
        ranks,
        max(1, len(ranks), total(matches.of(_ABORTED_PID))),
        is_secondary=reason == "after-exec",
        also_quoted=matches.of(_STARTED_TWICE)[:1] + matches.of(_ABORTED_PID)[:1] + workers[:1],
        conditions=frozenset({reason, "data-loader"} if is_loader else {reason}),
        where=first_place(from_same_rank(matches.of(tracebacks.WORKER_DEATH), failures)),
        next_step=CHECK_THE_HOST if reason == "cause-unknown" else LIST_THE_FORKS,
    )


PROBLEM = LogProblem([FAILURE, _ABORTED_PID, _STARTED_TWICE, _WORKER_EXIT], _find, _LINES)
