"""Chooses the run that `report` and `stacks` read."""

from __future__ import annotations

import os
from typing import NamedTuple

from forkguard._util import ranks
from forkguard.cli import terminal
from forkguard.diagnosis import merge
from forkguard.errors import InputError
from forkguard.records import reader, runs
from forkguard.records.reader import RecordFile


class Selection(NamedTuple):
    directory: str
    files: list[RecordFile]
    run: str | None  # None means the newest run in the files.


def _no_run_of(job: str, directory: str) -> InputError:
    return InputError(
        f"batch job {job} has no run in {directory}: to read another job's run, name its directory"
    )


def _last_default_run(job: str | None) -> str:
    for directory in runs.default_runs():
        if not job or os.path.basename(directory) in runs.ids_of_job(directory, job):
            return directory
    if job:
        raise _no_run_of(job, runs.default_root())
    raise InputError(f"no run is recorded in {runs.default_root()}: name the directory of one")


def _read(directory: str, run_ids: list[str]) -> list[RecordFile]:
    moved = runs.moved_from(directory)
    if moved:
        raise InputError(f"another user controls {directory!r}, so your run is in {moved}")
    with terminal.showing_progress():
        files = reader.read_directory(directory, only_runs=run_ids)
        # If only other runs have records here, the report says that it saw nothing of this one.
        if run_ids and not files:
            files = reader.read_directory(directory)
    if not files:
        raise InputError(f"there are no records in {directory!r}: no guarded process wrote there")
    if not any(file.header or file.events or file.has_lost_danger for file in files):
        cause = files[0].obstacle or "it holds no forkguard record"
        raise InputError(f"cannot read {os.path.join(directory, files[0].name)!r}: {cause}")
    return files


def read(named: str | None, out: str | None, *, every_run: bool = False) -> Selection:
    """Read the named directory, or else `out`, or else the last default run.

    Other jobs may write there too. So the run is the one that `forkguard env` began for this shell,
    or else the newest of this batch job, and only outside a job the newest of all.
    """
    job = ranks.batch_job()
    directory = named if named is not None else out or _last_default_run(job)
    run = runs.inherited_id() if named is None and out and not every_run else None
    is_chosen_by_job = not (run or every_run)
    job_runs = runs.ids_of_job(directory, job) if job and is_chosen_by_job else []
    files = _read(directory, [run] if run else job_runs)
    if job_runs:
        files = merge.of_runs(files, job_runs)
        # If the newest run recorded nothing, the run before it must not be reported in its place.
        run = None if any(file.run == job_runs[0] for file in files) else job_runs[0]
    elif job and is_chosen_by_job and named is None:
        raise _no_run_of(job, directory)
    return Selection(os.path.abspath(directory), files, run)
