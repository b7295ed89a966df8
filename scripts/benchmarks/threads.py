"""What a job pays to have its threads tracked, and what `run` uses to look after its children."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Iterator

from benchmarks.harness import FORKGUARD, Bench, Row, from_pairs, on_one_core, ratio

TIMED = """
    import os, statistics, sys, threading, time
    def fork():
        if os.fork() == 0:
            os._exit(0)
        os.wait()
    def start_and_join():
        thread = threading.Thread(target=int)
        thread.start()
        thread.join()
    def time_of(action):
        started = time.perf_counter()
        action()
        return time.perf_counter() - started
    action, repeats, threads = globals()[sys.argv[1]], int(sys.argv[2]), int(sys.argv[3])
    for _ in range(threads):
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    print(statistics.median(time_of(action) for _ in range(repeats)))
"""

REGIONS = """
    #include <omp.h>
    #include <stdio.h>
    int main(void) {
        static volatile double numbers[1024];
        const int repeats = 50000;
        const double started = omp_get_wtime();
        for (int turn = 0; turn < repeats; turn++) {
    #pragma omp parallel for num_threads(2)
            for (int i = 0; i < 1024; i++)
                numbers[i] += i;
        }
        printf("%g\\n", (omp_get_wtime() - started) / repeats);
    }
"""

# Each child has lost a thread and waits on a private futex, so it is examined like a suspect.
IDLE_CHILDREN = """
    import os, sys, threading, time
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    children = [os.fork() or threading.Event().wait() for _ in range(100)]
    print(flush=True)
    sys.stdin.read()
    for child in children:
        os.kill(child, 9)
"""
SETTLING_SECONDS, WINDOW_SECONDS, WINDOWS = 10, 20, 4


def _observer(bench: Bench) -> Row:
    job = [FORKGUARD, "run", sys.executable, bench.write("idle.py", IDLE_CHILDREN)]
    pipe = subprocess.PIPE
    with subprocess.Popen(job, env=bench.plain, stdin=pipe, stdout=pipe) as process:

        def cpu_seconds() -> float:
            return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9

        def window() -> tuple[float, float]:
            before = cpu_seconds()
            time.sleep(WINDOW_SECONDS)
            return cpu_seconds() - before, WINDOW_SECONDS

        time.sleep(SETTLING_SECONDS)
        windows = [window() for _ in range(WINDOWS)]
        process.communicate()
    return from_pairs("CPU of `run` with 100 idle children, to one core", windows)


def rows(bench: Bench) -> Iterator[Row]:
    guarded, script = bench.guarded(), bench.write("timed.py", TIMED)

    def compare(name: str, *command: str) -> Row:
        return ratio(name, bench.printed(command, guarded), bench.printed(command), 40)

    python = sys.executable, "-Wignore", script
    with on_one_core():
        yield compare("fork + wait with 64 live threads", *python, "fork", "200", "64")
        yield compare("starting and joining a thread", *python, "start_and_join", "2000", "0")
    program = os.fspath(bench.directory / "regions")
    bench.output(["cc", "-O2", "-fopenmp", bench.write("regions.c", REGIONS), "-o", program])
    yield compare("a small OpenMP region", program)
    yield _observer(bench)
