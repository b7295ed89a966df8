"""The types, conditions and placeholders that the catalogue uses."""

from __future__ import annotations

from functools import partial
from typing import Collection, NamedTuple

# The conditions that the shim can establish. Records store these names,
# so a name is never removed or given a new meaning.
CONDITIONS = {
    "undecided": "The verdict is unknown.",
    "refused": "forkguard refused the fork.",
    "aborted": "forkguard aborted the process.",
    "spawned": "forkguard started the child without a fork.",
    "skipped": "forkguard skipped the aborting handler.",
    "served": "The fork server made the worker.",
    "cured": "The fork was spawned, skipped or served.",
    "spawn-mode": "The mode is spawn.",
    "fix-mode": "The mode is fix.",
    "skippable": "Without the aborting handler the fork would be safe.",
    "preexec-fn": "The call has a preexec_fn, which needs a real fork.",
    "installed": "forkguard was started by install(), not by forkguard run.",
    "before-1.13": "libfabric is older than 1.13.",
    "from-1.13": "libfabric is 1.13 or newer.",
    "aborts-on-domain": "libfabric is 1.11.1 to 1.12.1, which reject verbs fork support under MPI.",
    "no-device": "No RDMA device is open in the process.",
    "devices-hidden": "The process's descriptors could not be listed.",
    "copy-on-fork": "The kernel copies pinned pages at a fork.",
    "false-alarm": "A handler aborts although no registered memory is at risk.",
    "open-mpi": "Open MPI is loaded.",
    "known-loader": "A known library loaded the fabric.",
    "known-load-line": "The Python line that loaded the fabric is known.",
    "data-loader": "A PyTorch DataLoader forks.",
    "workers": "multiprocessing forks a worker.",
    "subprocess": "subprocess or multiprocessing forks in order to exec.",
    "crashed": "The child has died by SIGSEGV.",
    "marked-by-variable": "RDMAV_FORK_SAFE or IBV_FORK_SAFE has turned verbs fork support on.",
    "marked-by-efa": "FI_EFA_FORK_SAFE has made libfabric turn verbs fork support on.",
    "marked": "Verbs fork support is on: children do not inherit registered pages.",
    "marked-by-nccl": "NCCL has turned verbs fork support on, as it always does.",
    "only-nccl-pages": "Every marked page was registered by NCCL.",
    "marked-by-cxi": "CXI_FORK_SAFE has made libcxi keep registered pages from children.",
    "marked-unseen": "Pages are kept from children, and the shim cannot tell whose they are.",
    "nothing-pinned": "No memory is registered yet, but the process has other threads.",
    "slingshot": "A Slingshot device is open.",
    "copy-on-fork-unknown": "The kernel may or may not copy every pinned page at a fork.",
    "out-of-tree-rdma": "Only an out-of-tree ib_core reports copy-on-fork.",
    "copies-ordinary-pages": "The kernel copies pinned pages at a fork, except huge ones.",
    "huge-pages-short": "Too few huge pages are free to copy the pinned ones.",
    "huge-pages-demanded": "FI_EFA_USE_HUGE_PAGE=1 or RDMAV_HUGEPAGES_SAFE is set.",
    "overcommit": "The kernel's overcommit policy has no room for a copy of the process.",
    "efa": "There is evidence of an EFA device.",
    "from-1.19": "libfabric is 1.19 or newer.",
    "assumed": "The verdict comes from a profile (--assume), and not from this machine.",
    "before-python-3.10": "The job's Python is older than 3.10.",
    "second-start": "MPI or Horovod is started for a rank that has joined the job already.",
    "in-child": "The second start is in a descendant of the rank.",
    "after-shutdown": "The rank has shut MPI or Horovod down before its exec.",
    "alone": "The job is one process, and nothing keeps it from starting again.",
    "readmits-all": "Ranks may start again if all of them do, as under MPICH and gloo.",
    "every-rank": "Every rank has restarted. Only a report can establish this.",
    "gloo": "Horovod uses its gloo controller.",
    "elastic": "Horovod is elastic.",
    "before-python-3.8": "The job's Python is too old for forkguard's Python code.",
    "process-pool": "A ProcessPoolExecutor forks.",
    "one-thread": "The runtime started one thread there.",
    "holder-guessed": "Which of the lost threads held the lock is not known.",
    "efa-of-2021": "The profile is the shipped one for the EFA stack of 2021.",
}

# The placeholders that the shim can fill, each with an example.
VALUES = {
    "libfabric": "libfabric 1.11.0",
    "loader": "Open MPI",
    "loaded_at": "train.py:3",
    "started_at": "train.py:4",
    "installed_at": "train.py:5",
    "devices": "uverbs0, uverbs1",
    "pinned": "64 MiB",
    "huge_pages": "4 MiB",
    "address": "0x7f3a12c00000",
    "profile": "efa",
    "hazard_from": "MPI_Init at train.py:3",
    "shortage": "3 GiB is needed and 1 GiB is available",
    "joined_at": "train.py:6",
    "rank_pid": "4121",
    "runtime": "polars",
    "threads": "8 threads",
    "thread": "The thread upload",
    "armed": "at data.py:7",
}


class Line(NamedTuple):
    """Shown if all of `when` hold, none of `unless` does, and every placeholder has a value."""

    label: str  # headline (the first that applies), why, fix, risky, no help or next
    text: str
    when: str = ""
    unless: str = ""
    # The shim prints a "no help" line only if the job has one of these settings: "NAME" with any
    # value but 0, or "NAME=PART" with PART in its value. A report always prints it.
    tried: tuple[str, ...] = ()
    runtime: str = ""  # If set, the line is shown only where {runtime} has this value.

    def holds_under(self, conditions: Collection[str]) -> bool:
        is_excluded = any(name in conditions for name in self.unless.split())
        return not is_excluded and all(name in conditions for name in self.when.split())


headline = partial(Line, "headline")
why = partial(Line, "why")
fix = partial(Line, "fix")
risky = partial(Line, "risky")
no_help = partial(Line, "no help")
next_step = partial(Line, "next")


class Problem(NamedTuple):
    title: str
    symptom: str  # Completes "You see ...". This and the summary are for docs/problems/.
    summary: str
    lines: tuple[Line, ...] = ()


class Advice(NamedTuple):
    headline: str
    why: tuple[str, ...]
    fixes: tuple[str, ...]
    risky: tuple[str, ...]
    no_help: tuple[str, ...]

    @property
    def all_fixes(self) -> tuple[str, ...]:
        return (*self.fixes, *(f"Risky: {cure}" for cure in self.risky))
