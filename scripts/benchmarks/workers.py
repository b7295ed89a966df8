"""How long a DataLoader takes to give its first batch, by where its workers come from."""

from __future__ import annotations

import sys
from typing import Iterator

from benchmarks.harness import EFA_STACK, FORKGUARD, QUIETLY, Bench, Row, ratio

FIRST_BATCH = """
    import sys, time, warnings
    import torch
    from torch.utils.data import DataLoader, Dataset

    class Squares(Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            return torch.tensor(index * index)

    if __name__ == "__main__":
        from mpi4py import MPI

        warnings.simplefilter("ignore")
        loader = DataLoader(Squares(), 8, num_workers=2, multiprocessing_context=sys.argv[1])
        started = time.perf_counter()
        batches = iter(loader)
        next(batches)
        print(time.perf_counter() - started)
"""

# The same stack with libfabric left out, so that a plain fork survives.
WITHOUT_LIBFABRIC = ["env", "OMPI_MCA_btl=^ofi,openib,uct"]
RANK = ["mpirun", "-n", "1", "--bind-to", "none", sys.executable]


def rows(bench: Bench) -> Iterator[Row]:
    job = [*RANK, bench.write("first_batch.py", FIRST_BATCH)]
    with_server = [FORKGUARD, "run", "--workers", "server", "--"]
    serving = [*QUIETLY, *EFA_STACK, *with_server, *job, "fork"]
    forking = [*WITHOUT_LIBFABRIC, *EFA_STACK, *job, "fork"]
    served, forked = bench.printed(serving), bench.printed(forking)
    spawned = bench.printed([*WITHOUT_LIBFABRIC, *EFA_STACK, *job, "spawn"])
    yield ratio("first batch with `--workers server`, to fork's", served, forked, 8)
    yield ratio("first batch with spawn, to `--workers server`'s", spawned, served, 3)
    whole = bench.timed(serving), bench.timed(forking)
    yield ratio("that whole job with `--workers server`, to fork's", *whole, 3)
