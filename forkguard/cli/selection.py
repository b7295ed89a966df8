"""Chooses the run that `report` and `stacks` read, and finds those that `runs` lists."""

from __future__ import annotations

import argparse
import os
from typing import Mapping, NamedTuple, Sequence

from forkguard._util import out_pattern, ranks
from forkguard.cli import terminal
from forkguard.cli.common import Parser, say
from forkguard.config import settings
from forkguard.diagnosis import merge
from forkguard.diagnosis.coverage import headers_of
from forkguard.errors import InputError, SettingError
from forkguard.records import reader, runs
from forkguard.records.reader import RecordFile
from forkguard.records.runs import layout, listing, names


class Selection(NamedTuple):
    directory: str
    files: list[RecordFile]
    run: str | None  # None means the newest run in the files.
    run_count: int = 1  # --job finds one for each requeue, array task, or step with its own `run`.


def add_options(parser: Parser) -> None:
    parser.add_argument(
        "directory", metavar="DIR", nargs="?", help="the records (default: the last run's)"
    )
    parser.add_argument("--job", metavar="ID", help="the runs of this batch job")
    parser.add_argument("--run", metavar="ID", help="this run, as `forkguard runs` lists it")


def settings_for(flags: Mapping[str, object]) -> settings.Settings:
    """A job under the site's prolog records even if the site's file is bad, so reading goes on."""

    def complain(error: SettingError) -> None:
        if not str(error).startswith(settings.SITE_FILE):
            raise error
        say(f"{error}. That is ignored.")

    return settings.resolve(flags, as_flags=True, complain=complain)


def find(
    named: Sequence[str], chosen: settings.Settings, *, job: str | None, run_id: str | None = None
) -> list[listing.StoredRun]:
    """Return the runs under the named directories, or else in the usual places."""
    for directory in named:
        with reader.reading(directory), os.scandir(directory):
            pass
    places = named or listing.usual_places(chosen.out_pattern)
    found = [
        run
        for run in listing.under(places)
        if (job is None or run.is_of_job(job)) and run_id in (None, run.label)
    ]
    if not found and (job, run_id) != (None, None):
        what = f"run {run_id!r:.100}" if job is None else f"run of the job {job!r:.100}"
        where = " or ".join(named or filter(None, (chosen.out_pattern, runs.default_root())))
        raise InputError(
            f"there is no {what} in {where}: it was not guarded, has been pruned, is another "
            "user's, or records elsewhere. `forkguard runs` lists those that are there"
        )
    return found


def _of_job(files: list[RecordFile], job: str) -> list[RecordFile]:
    """One run may have submitted many jobs."""
    own = [file for file in files if listing.is_job((file.header and file.header.job) or job, job)]
    if len(own) < len(files):
        from forkguard.diagnosis.stalls import worlds

        worlds.drop_others_stalls([file.journal for file in own if file.journal])
    return own


def _read_found(found: list[listing.StoredRun], job: str | None) -> Selection:
    with terminal.showing_progress():
        files = [file for run in found for file in reader.read_named(run.directory, run.names)]
    if job and any(listing.is_job(header.job or "", job) for header in headers_of(files)):
        files = _of_job(files, job)
    if not headers_of(files):
        cause = next(
            filter(None, (file.obstacle for file in files)), "no guarded process wrote there"
        )
        raise InputError(f"cannot read that run in {found[0].directory!r}: {cause}")
    newest = max(files, key=lambda file: file.header.time if file.header else 0)
    label = names.run_in(newest.name) or ""
    directory = next((run.directory for run in found if run.label == label), found[0].directory)
    return Selection(directory, files, None, len(found))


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


def _last_directory(pattern: str | None) -> str | None:
    """With %j in `out`, the last run is in the directory of some job."""
    directories = out_pattern.directories(pattern, of_every_user=False) if pattern else []
    readable = (directory for directory in directories if os.access(directory, os.R_OK))
    return max(readable, key=layout.modified, default=None)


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


def read(
    options: argparse.Namespace, chosen: settings.Settings, *, every_run: bool = False
) -> Selection:
    """Without --job or --run, read the named directory, or else `out`, or the last default run.

    Other jobs may write there too. So the run is the one that `forkguard env` began for this shell,
    or else the newest of this batch job, and only outside a job the newest of all.
    """
    named, out, job = options.directory, chosen.out, ranks.batch_job()
    if (options.job, options.run) != (None, None):
        places = [] if named is None else [named]
        return _read_found(find(places, chosen, job=options.job, run_id=options.run), options.job)
    inherited = None if runs.is_in_login_session() else runs.inherited_id()
    if named is None and not job and not inherited:
        out = _last_directory(chosen.out_pattern) or out
        if out and chosen.out_pattern != out_pattern.literal(out) and not os.path.exists(out):
            raise InputError(f"you have no run in {chosen.out_pattern}: try `forkguard runs`")
    directory = named if named is not None else out or _last_default_run(job)
    run = inherited if named is None and out and not every_run else None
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
