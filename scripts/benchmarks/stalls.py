"""How soon --stall-after reports, and how its report scales."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Iterator

from benchmarks.harness import FORKGUARD, OPEN_MPI, Bench, Row, ratio

HANG = """
    import threading, time
    from mpi4py import MPI

    for _ in range(32):
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, bytearray(8), MPI.BOR)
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
    delays = [_lateness(bench, bench.directory / f"hung-{turn}") for turn in range(5)]
    low, middle, high = statistics.quantiles(delays, n=4)
    yield Row("from the limit to the report", f"{middle:.1f} s", f"{low:.1f} to {high:.1f}", "")

    large, small = bench.directory / "large", bench.directory / "small"
    simulate(bench.directory / "hung-0", large, 100_000)
    simulate(bench.directory / "hung-0", small, 10_000)
    report = [FORKGUARD, "report", "--fail-on", "never"]
    timed = [bench.timed([*report, str(directory)]) for directory in (large, small)]
    yield ratio("`report` on 100,000 simulated ranks, to 10,000", timed[0], timed[1], 3)
    yield from _report_size(bench, large)
