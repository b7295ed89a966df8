"""How long doctor takes, beside one rank of mpirun."""

from __future__ import annotations

import sys
from typing import Iterator

from benchmarks.harness import EFA_STACK, FORKGUARD, ON_LOOPBACK, Bench, Row, other_python, ratio

DOCTOR = [FORKGUARD, "doctor", "--fail-on", "never"]
STARTS_MPI = [sys.executable, "-c", "from mpi4py import MPI"]


def rows(bench: Bench) -> Iterator[Row]:
    def compare(name: str, measured: list[str], baseline: list[str]) -> Row:
        environment = {**bench.plain, **ON_LOOPBACK}
        return ratio(
            name, bench.timed(measured, environment), bench.timed(baseline, environment), 9
        )

    one, four = ["mpirun", "-n", "1"], ["mpirun", "-n", "4"]
    yield compare(
        "`doctor`, to `mpirun -n 1` of a Python that starts MPI", DOCTOR, one + STARTS_MPI
    )
    yield compare("`doctor`, to `mpirun -n 1 true`", DOCTOR, [*one, "true"])
    yield compare(
        "`doctor --python` of another Python, to `mpirun -n 1` that starts MPI",
        [*DOCTOR, "--python", other_python("3.9")],
        one + STARTS_MPI,
    )
    yield compare(
        "`doctor` on libfabric 1.11.0, with its cure proved, to `mpirun -n 1` that starts MPI",
        EFA_STACK + DOCTOR,
        EFA_STACK + one + STARTS_MPI,
    )
    yield compare(
        "`mpirun -n 4 forkguard doctor`, to `mpirun -n 4` that starts MPI",
        four + DOCTOR,
        four + STARTS_MPI,
    )
