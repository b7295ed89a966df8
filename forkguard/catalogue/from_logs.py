"""The problems that the shim has no message for, and that `explain` finds in a log.

The signatures and the wording of each are in diagnosis/logs/problems/, in a module named after
its id. When two problems could equally have ended a job, the one listed first is blamed.
"""

from forkguard.catalogue.terms import Problem

PROBLEMS = {
    "mpi-init-failed": Problem(
        "MPI failed to start",
        '"MPI_INIT failed", or "An error occurred in MPI_Init"',
        "Often a spawned worker has imported the main module again, and claimed its parent's rank.",
    ),
    "stall": Problem(
        "some ranks never reached a collective",
        'a hang, or Horovod\'s "Stalled ranks" or "Missing ranks"',
        "Horovod's warning does not say where a missing rank is. [`--stall-after`](../hangs.md) "
        "does.",
    ),
    "mpi-peer-lost": Problem(
        "ranks lost contact with a peer",
        '"Connection reset by peer", or "Horovod has been shut down"',
        "`explain` blames the rank that was lost, or none. It never blames the ranks that print "
        "this.",
    ),
    "ompi-fork-warning": Problem(
        "Open MPI warns of a fork",
        '"A process has executed an operation involving a call to" `fork()`',
        "Only the openib transport prints this, up to Open MPI 4.1. The fork goes ahead.",
    ),
}
