"""Records how the command of `forkguard run` ended."""

from __future__ import annotations

import contextlib
import os

from forkguard.launch.supervisor import Ending
from forkguard.records.runs import Run, liveness, names
from forkguard.records.runs.writing import make_record, write_observations

_SLURM_DELAY = 90  # seconds. Slurm checks time limits about twice a minute.


def write(run: Run, result: Ending) -> None:
    stopped, limit = result.stopped_at, os.environ.get("SLURM_JOB_END_TIME", "")
    is_at_limit = stopped and limit.isdecimal() and abs(stopped - int(limit)) < _SLURM_DELAY
    record = make_record(
        "job",
        signal=result.fatal_signal,
        status=0 if result.fatal_signal else result.status,
        stopped_us=stopped and int(stopped * 1e6),
        is_at_time_limit=bool(is_at_limit),
    )
    with contextlib.suppress(OSError):  # The summary then says what is wrong with the directory.
        records = names.of_run(run.directory, run.id, run.joined)
        record["has_background"] = liveness.has_living_writer(run.directory, records)
        write_observations(run, [record])
