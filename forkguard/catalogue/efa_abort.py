"""libfabric's abort at a fork."""

from __future__ import annotations

from forkguard.catalogue import common
from forkguard.catalogue.terms import Line, Problem, fix, headline, no_help, risky, why


def _headlines(text: str, when: str = "") -> tuple[Line, ...]:
    return (
        headline(f"{text}, though nothing is at risk", f"{when} false-alarm", "marked"),
        headline(text, when),
    )


_NO_EFA_PROVIDER = ("FI_PROVIDER=tcp", "FI_PROVIDER=sockets", "FI_PROVIDER=^efa")

_LINES = (
    headline("spawned the child, since a fork might abort the job", "spawned undecided"),
    headline("spawned the child, since a fork would abort the job", "spawned"),
    headline("started the worker from the fork server, to avoid libfabric's abort", "served"),
    headline(
        "skipped libfabric's aborting handler, since no RDMA device is open", "skipped no-device"
    ),
    headline(
        "skipped libfabric's aborting handler, since this kernel copies pinned pages", "skipped"
    ),
    headline("cannot tell whether this fork will abort the job", "undecided"),
    *_headlines("refused a fork that would abort the job", "refused"),
    *_headlines("stopping the job at a fork that would abort it", "aborted"),
    *_headlines("this fork would abort the job on the cluster", "assumed"),
    *_headlines("this fork will abort the job"),
    *common.ASSUMED,
    why("{libfabric} has armed a handler that aborts on any fork.", unless="undecided"),
    why("{libfabric} may have a fork handler that could not be examined.", "undecided"),
    *common.origin("it"),
    why("The handler was armed at {started_at}."),
    why("No RDMA device is open in this process.", "false-alarm no-device"),
    why("This kernel copies pinned pages at a fork.", "false-alarm copy-on-fork"),
    why(
        "{devices} is open and copy-on-fork is not confirmed: registered memory is at risk.",
        unless="false-alarm assumed",
    ),
    why("That kernel has no copy-on-fork: registered memory is at risk.", "assumed", "false-alarm"),
    why(
        "Verbs fork support is on too, so without the abort a child would lack some pages.",
        "marked",
    ),
    *common.NOT_REDIRECTED,
    *common.option("mode", "fix", "lets the unchanged job finish", "skippable", "fix-mode cured"),
    *common.REDIRECT,
    *common.efa_fork_safe("from-1.13"),
    fix(
        "export OMPI_MCA_btl=^ofi,openib,uct to keep Open MPI from starting libfabric",
        "open-mpi no-device before-1.13",
        "assumed",
    ),
    *common.AVOID_THE_FORK,
    fix(
        "upgrade libfabric: from 1.11.2 it does not abort on hosts without EFA",
        "before-1.13 no-device",
    ),
    fix(
        "upgrade libfabric: 1.13 can fork safely, and 1.13.1 needs no setting on Linux 5.13+",
        "before-1.13",
        "no-device",
    ),
    risky(
        "RDMAV_FORK_SAFE=1 stops the abort, but on an RDMA host workers may then crash",
        unless="undecided",
    ),
    risky(
        "with EFA and MPI, RDMAV_FORK_SAFE=1 makes {libfabric} abort at start instead",
        "aborts-on-domain",
    ),
    no_help(
        "FI_EFA_FORK_SAFE=1 needs libfabric 1.13 or newer",
        "before-1.13",
        tried=("FI_EFA_FORK_SAFE",),
    ),
    no_help(
        "FI_PROVIDER=tcp or ^efa, and OMPI_MCA_mtl=^ofi alone, leave the handler armed",
        "before-1.13 no-device open-mpi",
        tried=(*_NO_EFA_PROVIDER, "OMPI_MCA_mtl=^"),
    ),
    no_help(
        "FI_PROVIDER=tcp or ^efa leaves the handler armed",
        "before-1.13 no-device",
        "open-mpi",
        tried=_NO_EFA_PROVIDER,
    ),
    no_help(
        "mpi_warn_on_fork=0 only hides Open MPI's own fork warning",
        "open-mpi",
        tried=("OMPI_MCA_mpi_warn_on_fork=0", "OMPI_MCA_mpi_warn_on_fork=false"),
    ),
    no_help(
        "setting a variable after libfabric has started",
        "from-1.13",
        tried=("FI_EFA_FORK_SAFE", "RDMAV_FORK_SAFE", "IBV_FORK_SAFE"),
    ),
)

PROBLEMS = {
    "efa-fork-abort": Problem(
        "libfabric aborts the process at a fork",
        '"Your job will now abort", after a notice about `fork()`',
        "libfabric's EFA provider has a fork handler that aborts the process, to protect "
        "registered memory. [Its release](../forks.md#library-and-kernel-releases) decides when.",
        _LINES,
    ),
}

EFA_FORK_SAFE_NOTICE = (
    "set FI_EFA_FORK_SAFE=1, since this host has an RDMA device and its kernel has no copy-on-fork"
)
