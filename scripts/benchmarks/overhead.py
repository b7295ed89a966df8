"""What a guarded job pays, beside what the other ways to find a fork or a hung rank would cost."""

from __future__ import annotations

import functools
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Iterator

from benchmarks.harness import (
    FORKGUARD,
    OPEN_MPI,
    QUIETLY,
    REPOSITORY,
    Bench,
    Row,
    on_one_core,
    ratio,
)

FORK_AND_WAIT = """
    import os, statistics, sys, time
    times = []
    for _ in range(int(sys.argv[1])):
        started = time.perf_counter()
        if os.fork() == 0:
            os._exit(0)
        os.wait()
        times.append(time.perf_counter() - started)
    open("median", "w").write(str(statistics.median(times)))
"""

RESIDENT_KIB = """
    import os
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    print(open("/proc/self/smaps_rollup").read().split("Rss:")[1].split()[0])
"""

AUDIT_HOOK = """
    import os, sys
    def hook(event, _arguments):
        if event == "os.fork":
            import traceback
            with open(os.devnull, "w") as log:
                traceback.print_stack(file=log)
    sys.addaudithook(hook)
"""

CATCHPOINT = """
    catch fork
    commands
    backtrace
    continue
    end
    run
"""

WAITING_RANK = """
    import os, sys, time
    from mpi4py import MPI
    pids = MPI.COMM_WORLD.gather(os.getpid())
    if pids:
        print(*pids, flush=True)
    while not os.path.exists("go"):
        time.sleep(1)
"""


def _alternatives(bench: Bench) -> dict[str, list[str]]:
    """Each goes before a command, and notes every fork."""
    (bench.directory / "audit").mkdir()
    bench.write("audit/sitecustomize.py", AUDIT_HOOK)
    gdb = ["gdb", "-nx", "-batch", "-x", bench.write("catch.gdb", CATCHPOINT), "--args"]
    return {
        "`strace -f -k`": ["strace", "-f", "-k", "-e", "trace=process", "-o", "/dev/null"],
        "`ltrace`, with no stack": ["ltrace", "-e", "fork", "-o", "/dev/null"],
        "a gdb catchpoint": [*QUIETLY, *gdb],
        "a Python audit hook": ["env", f"PYTHONPATH={bench.directory / 'audit'}"],
    }


def _memory(bench: Bench, guarded: dict[str, str]) -> Row:
    command = [sys.executable, bench.write("resident.py", RESIDENT_KIB)]
    with_shim, without = bench.printed(command, guarded), bench.printed(command)
    low, middle, high = statistics.quantiles([with_shim() - without() for _ in range(40)], n=4)
    spread = f"{low:.0f} to {high:.0f}"
    return Row("resident memory after a fork", f"+{middle:.0f} KiB", spread, f"{without():.0f} KiB")


def _dumps(bench: Bench) -> Iterator[Row]:
    job = ["mpirun", "-n", "4", sys.executable, bench.write("waiting.py", WAITING_RANK)]
    with subprocess.Popen(
        [*OPEN_MPI, FORKGUARD, "run", *job],
        env=bench.plain,
        cwd=bench.directory,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            pids = process.stdout.readline() if process.stdout else ""
            py_spy = Path(sys.executable).with_name("py-spy")
            each = f"for pid in {pids.strip()}; do {py_spy} dump --native --pid $pid || exit; done"
            stacks, spied = bench.timed([FORKGUARD, "stacks"]), bench.timed(["sh", "-c", each])
            yield ratio(
                "`forkguard stacks` of 4 ranks, to `py-spy dump --native`", stacks, spied, 5
            )
        finally:
            bench.write("go", "")


def rows(bench: Bench) -> Iterator[Row]:
    guarded, alternatives = bench.guarded(), _alternatives(bench)
    script = bench.write("forks.py", FORK_AND_WAIT)

    def forks(count: int, *prefix: str, environment: dict[str, str] | None = None) -> float:
        bench.timed([*prefix, sys.executable, script, str(count)], environment)()
        return float((bench.directory / "median").read_text())

    def plain() -> float:
        return forks(300)

    guarded_forks = functools.partial(forks, 300, environment=guarded)
    with on_one_core():
        yield ratio("fork + wait in Python, on one core", guarded_forks, plain, 50)
        for name, prefix in alternatives.items():
            yield ratio(f"... under {name}", functools.partial(forks, 20, *prefix), plain, 3)
    yield ratio("fork + wait in Python, on any core", guarded_forks, plain, 100)
    bench.output(["cc", "-shared", "-o", "empty.so", bench.write("empty.c", "int nothing;")])
    empty = {**guarded, "LD_PRELOAD": str(bench.directory / "empty.so")}
    with_empty = functools.partial(forks, 300, environment=empty)
    yield ratio("... with an empty library in the shim's place", with_empty, plain, 100)

    start = [sys.executable, "-c", "pass"]
    yield ratio("Python start-up", bench.timed(start, guarded), bench.timed(start), 400)
    yield ratio("... with an empty library", bench.timed(start, empty), bench.timed(start), 400)
    for name, prefix in alternatives.items():
        # `env` stands before both, as it does before the audit hook.
        under, bare = bench.timed([*prefix, *start]), bench.timed(["env", *start])
        yield ratio(f"... under {name}", under, bare, 50 if prefix[0] == "env" else 3)
    fixing = bench.timed(start, bench.guarded("fix"))
    yield ratio("Python start-up with `--mode fix`", fixing, bench.timed(start), 200)

    loader = [
        "mpirun",
        "-n",
        "2",
        sys.executable,
        str(REPOSITORY / "tests/data/jobs/loader_job.py"),
    ]
    around = bench.timed([*QUIETLY, *OPEN_MPI, FORKGUARD, "run", *loader])
    bare = bench.timed([*QUIETLY, *OPEN_MPI, *loader])
    yield ratio("`forkguard run mpirun -n 2` on the DataLoader job", around, bare, 12)

    gzip = ["gzip", "-c", bench.write("numbers", " ".join(map(str, range(200_000))))]
    yield ratio("gzip, which never forks", bench.timed(gzip, guarded), bench.timed(gzip), 60)
    shortest = ["/bin/true"]
    yield ratio("`/bin/true`", bench.timed(shortest, guarded), bench.timed(shortest), 500)
    launch = bench.timed([FORKGUARD, "run", "true"])
    yield ratio("`forkguard run true`, to `python -c pass`", launch, bench.timed(start), 40)
    yield _memory(bench, guarded)
    yield from _dumps(bench)
