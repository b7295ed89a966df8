"""How `forkguard runs` grows with a site's directory."""

from __future__ import annotations

import sys
from typing import Iterator

from benchmarks.harness import FORKGUARD, Bench, Row, ratio

USERS = 20
FORKS = "import forkguard, os; forkguard.mark_hazard(); os.fork() or os._exit(0)"


def _site(bench: Bench, count: int) -> str:
    """Copy one real run, with the summary that it left, into a directory for each job."""
    files = {p.name: p.read_text() for p in (bench.directory / "model").iterdir() if p.is_file()}
    run = next(name for name in files if name.endswith(".jsonl")).partition("+")[0]
    for job in range(count):
        directory = bench.directory / f"site-{count}/user{job % USERS}/{job}"
        directory.mkdir(parents=True)
        copy = f"{run[:-6]}{job:06x}"
        for name, text in files.items():
            (directory / name.replace(run, copy)).write_text(text.replace(run, copy))
    return f"site-{count}"


def rows(bench: Bench) -> Iterator[Row]:
    job = [FORKGUARD, "run", "--out=model", "--assume=efa", sys.executable, "-c", FORKS]
    bench.timed(["sh", "-c", 'FORKGUARD_JOB=1 "$@" 2>/dev/null', "sh", *job])()
    few, many = (bench.timed([FORKGUARD, "runs", _site(bench, n)]) for n in (1000, 10_000))
    yield ratio("`runs` on 10,000 runs, to 1,000", many, few, 7)
    for summary in bench.directory.glob("site-10000/*/*/.summary-*"):
        summary.unlink()
    first = many()
    yield Row(
        "... the first time, with no summaries", f"{first / many():.3g}x", "", f"{first:.2f} s"
    )
