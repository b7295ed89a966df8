"""What --stall-after costs a healthy job, how soon it reports, and how its report scales."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Iterator

from benchmarks.harness import FORKGUARD, OPEN_MPI, REPOSITORY, Bench, Row, from_pairs, ratio

HOROVOD_STACK = [str(REPOSITORY / "scripts/horovod-stack"), "--"]
WATCHED = [FORKGUARD, "run", "--stall-after", "60", "--"]

# Two runs of one job differ by more than the recorder costs. So one job takes both measures, turn
# about: mpi4py's slot for the call is pointed at the recorder, and then at MPI itself.
ALLREDUCE = """
    import ctypes, json, struct, time
    import numpy
    from mpi4py import MPI

    mpi = ctypes.CDLL("libmpi.so.40")
    recorded, direct = (
        ctypes.cast(function, ctypes.c_void_p).value
        for function in (mpi.MPI_Allreduce, mpi.PMPI_Allreduce)
    )
    assert recorded != direct
    world, given, got = MPI.COMM_WORLD, numpy.ones(1), numpy.zeros(1)
    world.Allreduce(given, got)

    memory, slots = open("/proc/self/mem", "r+b", 0), []
    for line in open("/proc/self/maps"):
        if line.rstrip().endswith(MPI.__file__):
            start, end = (int(word, 16) for word in line.split()[0].split("-"))
            words = struct.unpack(f"{(end - start) // 8}Q", ctypes.string_at(start, end - start))
            slots += [start + 8 * at for at, word in enumerate(words) if word == recorded]
    assert slots

    def measure(target):
        for slot in slots:
            memory.seek(slot)
            memory.write(struct.pack("Q", target))
        world.Barrier()
        started = time.perf_counter()
        for _ in range(20000):
            world.Allreduce(given, got)
        return (time.perf_counter() - started) / 20000

    pairs = [(measure(recorded), measure(direct)) for _ in range(100)]
    if world.rank == 0:
        print(json.dumps(pairs))
"""

TRAINING_STEP = """
    import statistics, time
    import horovod.torch as hvd, torch

    hvd.init()
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    batch, times = torch.ones(64, 512), []
    for _ in range(100):
        started = time.perf_counter()
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        times.append(time.perf_counter() - started)
    if hvd.rank() == 0:
        print(statistics.median(times[10:]))
"""

HANG = """
    import threading, time
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    if MPI.COMM_WORLD.rank == 1:
        print(time.time(), flush=True)
        threading.Event().wait()
    MPI.COMM_WORLD.Barrier()
"""
LIMIT = 2


def _lateness(bench: Bench, out: Path) -> float:
    """Return the seconds from the limit to the report. The job's records stay in `out`."""
    guard = [FORKGUARD, "run", "--out", str(out), "--stall-after", str(LIMIT), "--kill-on-stall"]
    job = [*OPEN_MPI, *guard, "mpirun", "-n", "2", sys.executable, bench.write("hang.py", HANG)]
    with subprocess.Popen(
        job, env=bench.plain, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout
        began = float(process.stdout.readline())
        next(line for line in process.stdout if "(stall; rank 1)" in line)
        seconds = time.time() - began - LIMIT
        process.stdout.read()
    return seconds


def simulate(real: Path, directory: Path, ranks: int) -> None:
    """Copy the records of a stalled job's rank 0 until the world has that many ranks."""
    directory.mkdir()
    for path in real.glob("*.jsonl"):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        own = lines[0].get("rank")
        for rank in [own] if own else [] if own is None else [0, *range(2, ranks)]:
            host = f"node{rank // 8}"
            copies = []
            for line in lines:
                if line["type"] == "stall" and rank != own:
                    continue
                changes = {"rank": rank, "world_size": ranks, "host": host, "pid": rank + 1}
                copy = {**line, **{key: changes[key] for key in changes if key in line}}
                if "groups" in line:
                    copy["groups"] = [{**g, "rank": rank, "size": ranks} for g in line["groups"]]
                copies.append(f"{json.dumps(copy)}\n")
            (directory / f"{host}-{rank + 1}-1.jsonl").write_text("".join(copies))


def _report_size(bench: Bench, directory: Path) -> Iterator[Row]:
    command = [FORKGUARD, "report", str(directory)]
    process = subprocess.Popen(command, env=bench.plain, stdout=subprocess.PIPE, text=True)
    text = process.stdout.read() if process.stdout else ""
    assert "(stall; rank 1)" in text
    peak = os.wait4(process.pid, 0)[2].ru_maxrss
    yield Row("... its peak memory", f"{peak >> 10} MiB", "", "")
    yield Row("... its length", f"{len(text.splitlines())} lines", "", "")


def rows(bench: Bench) -> Iterator[Row]:
    job = ["mpirun", "-n", "2", sys.executable, bench.write("allreduce.py", ALLREDUCE)]
    pairs = json.loads(bench.output([*OPEN_MPI, *WATCHED, *job]))
    yield from_pairs("mpi4py's Allreduce of one number, on 2 ranks", pairs)

    job = ["mpiexec", "-n", "2", "python", bench.write("step.py", TRAINING_STEP)]
    watched, plain = (bench.printed([*HOROVOD_STACK, *guard, *job]) for guard in (WATCHED, []))
    yield ratio("a Horovod training step with 16 tensors, on 2 ranks", watched, plain, 12)

    delays = [_lateness(bench, bench.directory / f"hung-{turn}") for turn in range(5)]
    low, middle, high = statistics.quantiles(delays, n=4)
    yield Row("from the limit to the report", f"{middle:.1f} s", f"{low:.1f} to {high:.1f}", "")

    large, small = bench.directory / "large", bench.directory / "small"
    simulate(bench.directory / "hung-0", large, 10_000)
    simulate(bench.directory / "hung-0", small, 1_000)
    report = [FORKGUARD, "report", "--fail-on", "never"]
    timed = [bench.timed([*report, str(directory)]) for directory in (large, small)]
    yield ratio("`report` on 10,000 simulated ranks, to 1,000", timed[0], timed[1], 5)
    yield from _report_size(bench, large)
