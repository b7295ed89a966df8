"""What the cures cost or save, on the real libfabric 1.11.0."""

from __future__ import annotations

import sys
from typing import Iterator

from benchmarks.harness import EFA_STACK, FORKGUARD, QUIETLY, Bench, Row, other_python, ratio

LARGE_PARENT = """
    import ctypes, statistics, subprocess, time
    providers = ctypes.byref(ctypes.c_void_p())
    fabric = ctypes.CDLL("libfabric.so.1")
    fabric.fi_getinfo(0x10005, None, None, ctypes.c_uint64(0), None, providers)
    held = bytearray(b"x") * (2 << 30)
    times = []
    for _ in range(30):
        started = time.perf_counter()
        subprocess.run(["true"], check=True)
        times.append(time.perf_counter() - started)
    print(statistics.median(times))
"""

EPOCHS = """
    import statistics, time, warnings
    import torch
    from mpi4py import MPI
    warnings.simplefilter("ignore")
    data = torch.utils.data.TensorDataset(torch.ones(4096, 64))
    loader = torch.utils.data.DataLoader(data, batch_size=64, num_workers=2)
    times = []
    for _ in range(15):
        started = time.perf_counter()
        for (batch,) in loader:
            MPI.COMM_WORLD.allreduce(float(batch.sum()))
        times.append(time.perf_counter() - started)
    print(statistics.median(times))
"""

# Silences the handler and, with no RDMA device, changes nothing else: the same job, healthy.
HEALTHY = [*EFA_STACK, "env", "RDMAV_FORK_SAFE=1"]


def _cured(mode: str) -> list[str]:
    return [*QUIETLY, *EFA_STACK, FORKGUARD, "run", "--mode", mode]


def rows(bench: Bench) -> Iterator[Row]:
    tool = [other_python("3.9"), bench.write("large_parent.py", LARGE_PARENT)]
    spawned, forked = bench.printed([*_cured("spawn"), *tool]), bench.printed([*HEALTHY, *tool])
    yield ratio("`subprocess.run` from Python 3.9 with 2 GiB: fork, to `spawn`", forked, spawned, 5)

    epochs = ["mpirun", "-n", "1", sys.executable, bench.write("epochs.py", EPOCHS)]
    fixed, healthy = bench.printed([*_cured("fix"), *epochs]), bench.printed([*HEALTHY, *epochs])
    yield ratio("DataLoader epoch under `fix`, to the healthy run", fixed, healthy, 12)
