"""Paired measurements: two commands run alternately, so that drift affects both alike."""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence

REPOSITORY = Path(__file__).parents[2]
FORKGUARD = str(Path(sys.executable).with_name("forkguard"))
QUIETLY = ["sh", "-c", 'exec "$@" 2>/dev/null', "sh"]
EFA_STACK = [str(REPOSITORY / "scripts/efa-stack"), "--"]
ON_LOOPBACK = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}
OPEN_MPI = ["env", *map("=".join, ON_LOOPBACK.items()), "OMPI_MCA_btl=^uct,openib"]

Measure = Callable[[], float]


class Row(NamedTuple):
    measure: str
    median: str
    quartiles: str
    baseline: str


def other_python(version: str) -> str:
    return f"{os.environ['RIG_CACHE']}/python-{version}/bin/python"


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """Waking another core takes longer, and varies more, than a fork's overhead."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def from_pairs(name: str, pairs: Sequence[tuple[float, float]]) -> Row:
    """Each pair is a measurement and its baseline."""
    low, middle, high = statistics.quantiles([value / base for value, base in pairs], n=4)
    baseline = statistics.median(base for _, base in pairs)
    return Row(name, f"{middle:.3g}x", f"{low:.3g} to {high:.3g}", _duration(baseline))


def ratio(name: str, measured: Measure, baseline: Measure, pairs: int) -> Row:
    def pair(turn: int) -> tuple[float, float]:
        # Whichever runs second finds warmer caches, so they swap places.
        return (baseline(), measured())[::-1] if turn % 2 else (measured(), baseline())

    pair(0)
    return from_pairs(name, [pair(turn) for turn in range(pairs)])


class Bench:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.plain = {
            "PATH": os.environ["PATH"],
            "HOME": str(directory),
            "RIG_CACHE": os.environ["RIG_CACHE"],
            "LANG": "C.UTF-8",
        }

    def write(self, name: str, text: str) -> str:
        (self.directory / name).write_text(textwrap.dedent(text))
        return str(self.directory / name)

    def output(self, command: Sequence[str], environment: Mapping[str, str] | None = None) -> str:
        return subprocess.check_output(
            command, env=environment or self.plain, cwd=self.directory, text=True, timeout=600
        )

    def guarded(self, mode: str = "log") -> dict[str, str]:
        """Return the environment that `forkguard run` gives to the processes of a job."""
        entries = self.output([FORKGUARD, "run", "--mode", mode, "env", "-0"]).split("\0")
        return dict(entry.split("=", 1) for entry in entries if entry)

    def printed(
        self, command: Sequence[str], environment: Mapping[str, str] | None = None
    ) -> Measure:
        """The command times itself, and prints the figure last."""
        return lambda: float(self.output(command, environment).split()[-1])

    def timed(
        self, command: Sequence[str], environment: Mapping[str, str] | None = None
    ) -> Measure:
        def measure() -> float:
            started = time.perf_counter()
            subprocess.run(
                command,
                env=environment or self.plain,
                cwd=self.directory,
                stdout=subprocess.DEVNULL,
                check=True,
            )
            return time.perf_counter() - started

        return measure
