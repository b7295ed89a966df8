"""A DataLoader or joblib worker died by SIGSEGV, perhaps on a page that it did not inherit."""

from __future__ import annotations

from typing import Iterator

from forkguard.catalogue.terms import fix, headline, no_help, why
from forkguard.diagnosis.logs.candidates import Candidate, LogProblem
from forkguard.diagnosis.logs.matches import (
    Matches,
    conditions_of,
    first_place,
    from_same_rank,
    total,
)
from forkguard.diagnosis.logs.problems import ompi_fork_warning
from forkguard.diagnosis.logs.programs import environment, labels, tracebacks
from forkguard.diagnosis.logs.signatures import Signature

WORKER_SEGFAULT = Signature(
    "killed by signal: Seg|segmentation fault encountered|SIGSEGV(-11)|DataLoader worker",
    r"""(?P<detail>DataLoader) worker \(pid \d+\) is killed by signal: Segmentation
    | Unexpected segmentation fault encountered in worker
    | exit codes of the workers are \{ [^}]{0,80}? SIGSEGV""",
)

_LINES = (
    headline("a worker died by SIGSEGV, and the log does not say why", "no-sign-of-rdma"),
    headline("a worker died by SIGSEGV, likely on a page it did not inherit", "worker-crashed"),
    why(
        "The job uses RDMA. With verbs fork support on, children do not inherit registered pages.",
        "worker-crashed",
        "marked marked-by-cxi guarded",
    ),
    why(
        "FI_EFA_FORK_SAFE is set, which turns that on unless the kernel has copy-on-fork.",
        "efa-fork-safe",
    ),
    why(
        "The log shows no RDMA, so a bug in the worker's own code is as likely as the fork.",
        "no-sign-of-rdma",
    ),
    fix("run without workers: if it still crashes, no fork is to blame", "no-sign-of-rdma"),
    no_help("RDMAV_FORK_SAFE=1 is what leaves the pages out", "worker-crashed", "marked-by-cxi"),
)


def _find(matches: Matches) -> Iterator[Candidate]:
    crashes = matches.of(WORKER_SEGFAULT)
    settings = matches.of(environment.VERBS_FORK_SAFE, environment.CXI_FORK_SAFE)
    settings = settings or matches.of(environment.EFA_FORK_SAFE)
    rdma = matches.of(environment.EFA, environment.VERBS, ompi_fork_warning.WARNING)
    # A spawned worker inherits no pages, and a job on sockets registers none.
    if (
        not crashes
        or matches.has(environment.SPAWN)
        or (matches.has(environment.NO_RDMA) and not rdma)
    ):
        return
    stacks = from_same_rank(matches.of(tracebacks.WORKER_DEATH), crashes)
    conditions = {"worker-crashed", "workers", *conditions_of(stacks)}
    if any(crash.detail or "Unexpected" in crash.quote.text for crash in crashes):
        conditions.add("data-loader")
    if matches.has(environment.CXI_FORK_SAFE):
        conditions.add("marked-by-cxi")
    elif matches.has(environment.VERBS_FORK_SAFE):
        conditions |= {"marked", "marked-by-variable"}
    elif settings:
        conditions.add("efa-fork-safe")  # A log does not show whether libfabric read it.
    if matches.has(environment.NCCL_VERBS):
        conditions.add("marked-by-nccl")
    # PyTorch reports each death twice: in the worker, and in its parent.
    in_parent = total(crash for crash in crashes if crash.detail)
    yield Candidate(
        "child-segfault",
        crashes,
        labels.failed_ranks(matches, crashes, "exit"),
        max(in_parent, total(crashes) - in_parent),
        also_quoted=settings[:1] + rdma[:1],
        conditions=environment.conditions(matches) | conditions,
        where=first_place(stacks),
        variant="" if settings or rdma else "no-sign-of-rdma",
    )


PROBLEM = LogProblem(
    [WORKER_SEGFAULT], _find, _LINES, death_types=("exit", "abort", "segfault", "kill", "signal")
)
