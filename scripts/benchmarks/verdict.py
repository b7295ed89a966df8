"""What judging a fork costs with memory registered on a device, in the emulated machine."""

from __future__ import annotations

import sys
from typing import Iterator

from benchmarks.harness import REPOSITORY, Bench, Row, from_pairs

# forkguard is switched on and off within one process, because two boots differ too much.
PAIRED_FORKS = """
    import mmap, os, runpy, sys, time
    import forkguard
    if sys.argv[1] == "first":
        forkguard.install()
    runpy.run_path(sys.argv[3])["register"]()
    # Neighbours with different rights cannot merge into one mapping.
    held = [mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, 1 + n % 2 * 2) for n in range(int(sys.argv[2]))]

    def fork_time():
        started = time.perf_counter()
        if os.fork() == 0:
            os._exit(0)
        os.wait()
        return time.perf_counter() - started

    for _ in range(40):
        for switch in (forkguard.install, forkguard.uninstall):
            switch()
            print(sorted(fork_time() for _ in range(5))[2])
"""


def rows(bench: Bench) -> Iterator[Row]:
    script = bench.write("paired_forks.py", PAIRED_FORKS)
    machine = [str(REPOSITORY / "scripts/rdma-vm"), "--timeout", "550", "--"]
    job = str(REPOSITORY / "tests/data/jobs/verbs_job.py")
    for name, arrival, mappings in (
        ("fork + wait with memory registered", "first", 0),
        ("... and 20,000 mappings", "first", 20_000),
        ("... and `install()` after libibverbs", "late", 20_000),
    ):
        output = bench.output([*machine, sys.executable, script, arrival, str(mappings), job])
        times = [float(word) for word in output.split()]
        yield from_pairs(name, list(zip(times[::2], times[1::2])))
