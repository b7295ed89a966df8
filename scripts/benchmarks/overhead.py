"""What a guarded process pays, beside what strace would cost."""

from __future__ import annotations

import statistics
import sys
from typing import Iterator

from benchmarks.harness import FORKGUARD, Bench, Row, ratio

FORK_AND_WAIT = """
    import os, statistics, sys, time
    times = []
    for _ in range(int(sys.argv[1])):
        started = time.perf_counter()
        if os.fork() == 0:
            os._exit(0)
        os.wait()
        times.append(time.perf_counter() - started)
    print(statistics.median(times))
"""

RESIDENT_KIB = """
    import os
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    print(open("/proc/self/smaps_rollup").read().split("Rss:")[1].split()[0])
"""

STRACE = ["strace", "-f", "-k", "-e", "trace=process", "-o", "/dev/null"]


def _memory(bench: Bench, guarded: dict[str, str]) -> Row:
    command = [sys.executable, bench.write("resident.py", RESIDENT_KIB)]
    with_shim, without = bench.printed(command, guarded), bench.printed(command)
    low, middle, high = statistics.quantiles([with_shim() - without() for _ in range(40)], n=4)
    spread = f"{low:.0f} to {high:.0f}"
    return Row("resident memory after a fork", f"+{middle:.0f} KiB", spread, f"{without():.0f} KiB")


def rows(bench: Bench) -> Iterator[Row]:
    guarded = bench.guarded()
    script = bench.write("forks.py", FORK_AND_WAIT)
    forks = [sys.executable, script, "300"]
    yield ratio("fork + wait in Python", bench.printed(forks, guarded), bench.printed(forks), 40)
    traced = bench.printed([*STRACE, sys.executable, script, "10"])
    yield ratio("... under `strace -f -k`", traced, bench.printed(forks), 4)

    start = [sys.executable, "-c", "pass"]
    gzip = ["gzip", "-c", bench.write("numbers", " ".join(map(str, range(200_000))))]
    for name, command in (("Python start-up", start), ("a program that never forks (gzip)", gzip)):
        yield ratio(name, bench.timed(command, guarded), bench.timed(command), 200)
        yield ratio(
            "... under `strace -f -k`", bench.timed([*STRACE, *command]), bench.timed(command), 6
        )

    fixing = bench.timed(start, bench.guarded("fix"))
    yield ratio("Python start-up with `--mode fix`", fixing, bench.timed(start), 200)
    shortest = ["/bin/true"]
    yield ratio("`/bin/true`", bench.timed(shortest, guarded), bench.timed(shortest), 500)
    launch = bench.timed([FORKGUARD, "run", "true"])
    yield ratio("`forkguard run true`, to `python -c pass`", launch, bench.timed(start), 40)
    yield _memory(bench, guarded)
