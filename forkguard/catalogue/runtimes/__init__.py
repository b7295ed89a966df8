"""The libraries whose threads forkguard knows. To add one, write its file and list it here.

A library needs no entry to be noticed. An entry gives it a name and its own advice, and turns the
warning for a child that waits in it into an error.
"""

from forkguard.catalogue.runtimes import (
    cuda,
    executors,
    grpc,
    jax,
    locks,
    mpi,
    openmp,
    polars,
    survivors,
    tensorflow,
    tokenizers,
)

# The first entry that fits a thread is its runtime.
RUNTIMES = (
    *survivors.RUNTIMES,
    cuda.RUNTIME,
    *executors.RUNTIMES,
    grpc.RUNTIME,
    jax.RUNTIME,
    *locks.RUNTIMES,
    mpi.RUNTIME,
    openmp.RUNTIME,
    polars.RUNTIME,
    tensorflow.RUNTIME,
    tokenizers.RUNTIME,
)
