"""explain on large logs, against grep given the same phrases."""

from __future__ import annotations

import random
import re
import sys
from pathlib import Path
from typing import Iterator

from benchmarks.harness import FORKGUARD, REPOSITORY, Bench, Row, ratio
from forkguard.diagnosis.logs.scan import CLUE_PHRASES, MESSAGE_PHRASES

GIB = 1 << 30
SILENT_RANK = 517
ABORT = (REPOSITORY / "tests/data/logs/efa-abort-mpirun-tagged.log").read_bytes()

PEAK_MIB = """
    import resource, subprocess, sys
    subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def _training(flooded: bool = False) -> bytes:
    rng = random.Random(0)
    lines = []
    for step in range(50_000):
        tag = f"[1,{rng.randrange(64)}]"
        lines.append(
            f"{tag}<stdout>:2024-08-19 03:12:{step % 60:02} INFO epoch {step // 999} step {step} "
            f"loss {rng.random():.4f} lr 3e-4, {rng.randrange(9999)} samples per second\n"
        )
        if flooded:
            lines.append(f"{tag}<stderr>:mca_btl_tcp_frag_recv: readv failed: Connection reset\n")
    return "".join(lines).encode()


def _write(path: Path, block: bytes, size: int) -> None:
    """The abort is in the middle, where only the search can find it."""
    repeats = size // len(block) // 2 + 1
    with path.open("wb") as log:
        log.writelines([*[block] * repeats, ABORT, *[block] * repeats])


def _nccl_timeouts(size: int) -> str:
    """Every rank but one prints what rank 1 of the sample does, with a full C++ stack."""
    sample = (
        REPOSITORY / "tests/data/logs/endings/nccl-timeout-silent-rank-torchrun.log"
    ).read_text()
    lines = sample.splitlines(keepends=True)
    frame = next(line for line in lines if line.startswith("frame #0"))
    own = "".join(line for line in lines if line.startswith("[rank1]")) + frame * 16
    waiters = (rank for rank in range(size) if rank != SILENT_RANK)
    texts = (re.sub(r"(?<=[Rr]ank)( ?)1]", rf"\g<1>{rank}]", own) for rank in waiters)
    return f"world size {size}\n{''.join(texts)}srun: error: n1: task 0: Aborted\n"


def _many_ranks(bench: Bench) -> Row:
    small, large = (
        [
            FORKGUARD,
            "explain",
            "--fail-on",
            "never",
            bench.write(f"{size}.log", _nccl_timeouts(size)),
        ]
        for size in (800, 8000)
    )
    for command in (small, large):
        if f"nccl-timeout; rank {SILENT_RANK})" not in bench.output(command):
            raise SystemExit(f"explain missed the silent rank in {command[-1]}")
    return ratio("NCCL timeouts of 8,000 ranks, to 800", bench.timed(large), bench.timed(small), 3)


def rows(bench: Bench) -> Iterator[Row]:
    yield _many_ranks(bench)
    log, phrases = bench.directory / "job.log", bench.directory / "phrases"
    phrases.write_text("\n".join(MESSAGE_PHRASES + CLUE_PHRASES))
    explain = [FORKGUARD, "explain", "--fail-on", "never", str(log)]
    # With its output on /dev/null, grep stops at the first match.
    grep = ["sh", "-c", 'grep -c -F -f "$0" "$1" >count', str(phrases), str(log)]
    peak = bench.printed([sys.executable, bench.write("peak.py", PEAK_MIB), *explain])
    for name, block, size in (
        ("1 GiB log", _training(), GIB),
        ("1 GiB log with a match on every other line", _training(flooded=True), GIB),
        ("1 GiB log of nothing but aborts", ABORT * 1000, GIB),
        ("two 100 MiB lines", _training().replace(b"\n", b" "), 200 << 20),
    ):
        _write(log, block, size)
        if "efa-fork-abort; rank 3" not in bench.output(explain):
            raise SystemExit(f"explain missed the abort in: {name}")
        yield ratio(f"{name}, to `grep -c -F -f`", bench.timed(explain), bench.timed(grep), 3)
        yield Row(f"{name}: peak memory", f"{peak():.0f} MiB", "", "")
