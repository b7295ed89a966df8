"""The problems that the shim has no message for, and that `explain` finds in a log.

The signatures and the wording of each are in diagnosis/logs/problems/, in a module named after
its id. When two problems could equally have ended a job, the one listed first is blamed.
"""

TITLES = {
    "mpi-init-failed": "MPI failed to start",
    "stall": "some ranks never reached a collective",
    "mpi-peer-lost": "ranks lost contact with a peer",
    "ompi-fork-warning": "Open MPI warns of a fork",
}
