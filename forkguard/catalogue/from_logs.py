"""Problems, and lines of the other problems, that only a log shows."""

from __future__ import annotations

from typing import Collection

from forkguard.catalogue.terms import Line, Problem

_OUTLIVED = Line("why", "The job went on afterwards.", "outlived")

_OMPI_WARNING = (
    Line("why", "Open MPI's openib transport warns once in each process, and the fork goes ahead."),
    Line("why", "The parent is safe with verbs fork support, which openib asks for by default."),
    Line("why", "The child may then lack the registered pages, and crash if it touches one."),
    Line("why", "Open MPI held back the same warning from {others} more, and names no rank there."),
    _OUTLIVED,
    Line("fix", "export OMPI_MCA_btl=^openib, if UCX or libfabric can carry the traffic"),
    Line("fix", "fork before MPI_Init, or use posix_spawn"),
    Line("no help", "mpi_warn_on_fork=0 only hides the text"),
)

_STALL = (
    Line("headline", "some ranks were late for a collective, and then arrived", "outlived"),
    Line("why", "Horovod's other ranks waited for them. The rank that prints this only reports."),
    Line("why", "This format lists the ranks that arrived; the rest are missing.", "ready-list"),
    Line(
        "why",
        "This format lists the ranks that arrived, and the log does not give the job's size: "
        "any rank above the highest listed is missing too.",
        "ready-list-without-size",
    ),
    Line(
        "why",
        "Every rank is missing, so the ranks name their operations differently.",
        "all-missing",
    ),
    Line(
        "why", "Horovod then shut the job down (HOROVOD_STALL_SHUTDOWN_TIME_SECONDS).", "shut-down"
    ),
    _OUTLIVED,
    Line("fix", "give each collective the same name and order on every rank", "all-missing"),
    Line(
        "fix",
        "give every rank the same number of batches, or call hvd.join() after the last",
        unless="all-missing outlived",
    ),
    Line(
        "fix", "look for a collective under a condition such as hvd.rank() == 0", unless="outlived"
    ),
    Line("fix", "raise HOROVOD_STALL_CHECK_TIME_SECONDS if the wait is expected", "outlived"),
    Line("no help", "HOROVOD_STALL_CHECK_DISABLE=1 only hides the warning", unless="outlived"),
)

_EXEC = (
    Line("headline", "the job went silent after a rank restarted itself by exec", "went-silent"),
    Line("headline", "a rank restarted itself by exec after MPI_Init", "failed-again"),
    Line("why", "If MPI had started, the job hangs, often with no stall warning.", "went-silent"),
    Line("why", "The log tells of a restart, and MPI_Init then fails.", "failed-again"),
    _OUTLIVED,
)

_PEER_LOST = (
    Line("why", "The ranks that print this are bystanders: another process went away."),
    Line(
        "why",
        "Nothing here shows why. It may have crashed, been killed, or finished early.",
        unless="cause-known outlived",
    ),
    _OUTLIVED,
    Line("fix", "cure what ended the job, and this goes with it", "cause-known"),
    Line(
        "fix",
        "read the last lines of the ranks that do not print this, and dmesg on their hosts",
        unless="cause-known",
    ),
    Line("no help", "longer timeouts, if the peer is dead"),
)

_INIT_FAILED = (
    Line("headline", "a worker started MPI again, and failed", "in-worker"),
    Line(
        "why",
        "A spawned worker imports the main module again, and claims its parent's rank in MPI_Init.",
        "in-worker",
    ),
    Line("why", "The restarted program called MPI_Init for a rank that had done so.", "after-exec"),
    Line(
        "why",
        "Open MPI says this when a rank starts MPI twice: in a child process, or after an exec.",
        "started-twice",
    ),
    Line(
        "why",
        "Nothing here points to a child or an exec, so the installation or launch may be at fault.",
        "cause-unknown",
    ),
    _OUTLIVED,
    Line(
        "fix",
        'move hvd.init() and the import of mpi4py.MPI under if __name__ == "__main__"',
        unless="after-exec cause-unknown",
    ),
    Line(
        "fix",
        "give children MPI4PY_RC_INITIALIZE=0, and no PMI, PMIX or OMPI variables",
        unless="after-exec cause-unknown",
    ),
    Line("fix", "use the fork start method, under forkguard run --workers server", "in-worker"),
    Line("fix", "num_workers=0 avoids the worker", "data-loader"),
    Line("fix", "restart the whole job by a loop around the launcher", "after-exec"),
    Line("fix", "check that the launcher and the job use the same MPI library", "cause-unknown"),
    Line("no help", "RDMAV_FORK_SAFE and FI_EFA_FORK_SAFE: memory is not the trouble", "in-worker"),
)

PROBLEMS = {
    "ompi-fork-warning": Problem("Open MPI warns of a fork", _OMPI_WARNING),
    "stall": Problem("some ranks never reached a collective", _STALL),
    "mpi-peer-lost": Problem("ranks lost contact with a peer", _PEER_LOST),
    "mpi-init-failed": Problem("MPI failed to start", _INIT_FAILED),
}

_EFA_ABORT = (
    Line("headline", "libfabric aborted at start: verbs fork support is on", "efa-domain-abort"),
    Line(
        "headline",
        "libfabric aborted at start: huge pages with fork support",
        "efa-huge-page-abort",
    ),
    Line("headline", "libfabric aborted the process at a fork", "library-aborted"),
    Line("why", "libfabric's EFA provider aborts a process that forks.", "library-aborted"),
    Line("why", "The wording is that of libfabric {release}."),
    Line("why", "Too little of the message is here to tell the release.", "release-unknown"),
    Line("why", "That release does so even on a host with no EFA device.", "armed-at-start", "efa"),
    Line(
        "why",
        "No fork is needed: libfabric 1.11.1 to 1.12.1 reject verbs fork support under MPI.",
        "efa-domain-abort",
    ),
    Line(
        "why",
        "No fork is needed: libfabric 1.19 or newer rejects FI_EFA_USE_HUGE_PAGE=1 beside a "
        "fork-safe variable, unless the kernel has copy-on-fork.",
        "efa-huge-page-abort",
    ),
    _OUTLIVED,
    Line(
        "fix",
        "forkguard run --mode fix ... lets the job finish where nothing is at risk",
        "library-aborted",
        "from-1.13",
    ),
    Line(
        "fix",
        "if the hosts have no EFA, export OMPI_MCA_btl=^ofi,openib,uct",
        "armed-at-start open-mpi",
        "efa",
    ),
    Line("fix", "on libfabric 1.13 or newer, export FI_EFA_FORK_SAFE=1", "release-unknown"),
    Line("fix", "Linux 5.13 or newer with rdma-core 35 or newer needs no setting", "from-1.13.1"),
    Line(
        "fix",
        "unset RDMAV_FORK_SAFE and IBV_FORK_SAFE, and export OMPI_MCA_btl=^openib",
        "efa-domain-abort",
    ),
    Line(
        "fix",
        "upgrade libfabric to 1.13 or newer: the only cure with rdma-core 51 and copy-on-fork",
        "efa-domain-abort",
    ),
    Line("fix", "export FI_EFA_USE_HUGE_PAGE=0", "efa-huge-page-abort"),
    Line("no help", "FI_PROVIDER=tcp or ^efa leaves the handler armed", "armed-at-start"),
    Line("no help", "avoiding forks: this abort comes before any", "efa-domain-abort"),
    Line("no help", "avoiding forks: this abort comes before any", "efa-huge-page-abort"),
)

_CHILD_SEGFAULT = (
    Line(
        "headline", "a worker died by SIGSEGV, for a reason that the log omits", "no-sign-of-rdma"
    ),
    Line(
        "headline",
        "a worker died by SIGSEGV, likely on a page it did not inherit",
        "worker-crashed",
    ),
    Line(
        "why",
        "The job uses RDMA. With verbs fork support on, children do not inherit registered pages.",
        "worker-crashed",
        "marked marked-by-cxi guarded",
    ),
    Line(
        "why",
        "FI_EFA_FORK_SAFE is set, which turns that on unless the kernel has copy-on-fork.",
        "efa-fork-safe",
    ),
    Line(
        "why",
        "Nothing here shows RDMA, so a bug in the worker's own code is as likely as the fork.",
        "no-sign-of-rdma",
    ),
    _OUTLIVED,
    Line("fix", "run without workers: if it still crashes, no fork is to blame", "no-sign-of-rdma"),
    Line(
        "no help",
        "RDMAV_FORK_SAFE=1 is what leaves the pages out",
        "worker-crashed",
        "marked-by-cxi",
    ),
)

_FORK_ENOMEM = (
    Line("why", "The EFA provider takes huge pages, and a fork must copy them.", "efa", "guarded"),
    Line("why", "FI_EFA_USE_HUGE_PAGE=0 is set already.", "huge-pages-off"),
    _OUTLIVED,
)

# Lines that go before a shim problem's own, under conditions that the shim does not know.
EXTRA_LINES = {
    "efa-fork-abort": _EFA_ABORT,
    "fork-corrupts-memory": (
        Line("why", "The job went on, but its results may be wrong.", "outlived", "cured refused"),
    ),
    "child-segfault": _CHILD_SEGFAULT,
    "fork-enomem": _FORK_ENOMEM,
    "exec-after-mpi-init": _EXEC,
}

# libfabric's warnings, after which it does not abort but does without EFA.
NOTES = {
    "efa-too-late": "EFA could not turn fork support on, as memory was registered already. "
    "Export FI_EFA_FORK_SAFE=1 before the job starts.",
    "efa-huge-pages-safe": "EFA rejects RDMAV_HUGEPAGES_SAFE beside fork support: unset it.",
}

# For a missing rank of which the log holds no dump.
SILENT_RANK_FIXES = (
    "check that the log has that rank's stderr, and that it runs under --stall-after",
    "if so it died or froze: read its last output, and dmesg on its host",
)

_FIND_THE_LINE = "forkguard run -- YOUR COMMAND    names the line and the rank of the fork"
_LIST_THE_FORKS = "forkguard run -v -- YOUR COMMAND    lists every fork with its line and rank"
_EXAMINE_THE_HOST = "forkguard doctor    shows the libraries and variables that the job would get"
_NEXT_STEPS = {
    "watched": "",
    "guarded": "forkguard report -v    shows the stacks that this run recorded",
    "efa-domain-abort": _EXAMINE_THE_HOST,
    "efa-huge-page-abort": _EXAMINE_THE_HOST,
    "cause-unknown": _EXAMINE_THE_HOST,
    "cause-known": "",
    "ompi-fork-warning": _LIST_THE_FORKS,
    "mpi-init-failed": _LIST_THE_FORKS,
    "mpi-peer-lost": "forkguard run -- YOUR COMMAND    shows whether a fork ended the peer",
    "stall": "forkguard run --stall-after 300 -- YOUR COMMAND    shows where a missing rank is",
    "exec-after-mpi-init": "forkguard run -- YOUR COMMAND    names the restart's line and rank",
}


def next_step(problem: str, conditions: Collection[str]) -> str:
    """Return the command that tells more next time. A condition goes before the problem."""
    steps = (step for name, step in _NEXT_STEPS.items() if name == problem or name in conditions)
    return next(steps, _FIND_THE_LINE)
