"""explain on large logs, against grep given the same phrases."""

from __future__ import annotations

import random
import sys
from pathlib import Path
from typing import Iterator

from benchmarks.harness import FORKGUARD, REPOSITORY, Bench, Row, ratio
from forkguard.diagnosis.logs.scan import CLUE_PHRASES, MESSAGE_PHRASES

GIB = 1 << 30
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


def rows(bench: Bench) -> Iterator[Row]:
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
