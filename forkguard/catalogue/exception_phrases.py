"""Phrases of libraries' exceptions that say how a job ended.

An exception's message may hold a secret. So the shim records it only from the first of these on,
and the signatures in diagnosis/endings/kinds/ then read it as they read a log.
"""

# A rank that raises one of these may only have waited for another, or lost it.
COMMUNICATION_PHRASES = (
    "gloo/transport",
    "[Rank 0]: Rank",
    "successfully reached monitoredBarrier",
    "Detected mismatch between collectives",
    "DDP expects same model",
    "appears not to match sizes",
    "wait timeout after",
    "waiting for clients",
    "Timed out initializing process group",
    "is setting up NCCL communicator",
    "client socket has timed out",
    "Failed to recv, got 0 bytes",
    "Socket Timeout",
    "Watchdog caught collective",
    "NCCL communicator was aborted",
    "remote process exited",
    "Barrier timed out",
    "stopped sending heartbeats",
    "RPC call to",
    "Engine iteration timed out",
    "MPI_ERR_",
    "Horovod has been shut down",
)
EXCEPTION_PHRASES = (
    *COMMUNICATION_PHRASES,
    "DataLoader worker (pid",
    "unable to allocate shared memory",
    "unable to write to file <",
    "Cannot re-initialize",
    "Cannot allocate memory",
    "terminated with signal SIG",
)
