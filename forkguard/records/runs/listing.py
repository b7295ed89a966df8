"""Finds the runs in directories by the names of their files, without opening any."""

from __future__ import annotations

import contextlib
import os
from typing import Iterable, Iterator

from forkguard._util import out_pattern
from forkguard.records.runs import Run, layout, names
from forkguard.records.runs.names import Name

_MOST_LEVELS = 3  # below a named directory, as in SITE/USER/JOB


class StoredRun:
    def __init__(self, directory: str, label: str) -> None:
        self.directory = directory
        self.label = label  # Its id as file names have it. Empty for all runs of release 0.1.0.
        self.names: list[Name] = []
        self.jobs: list[str] = []  # every name of its batch jobs

    def path(self, name: str) -> str:
        return os.path.join(self.directory, name)

    @property
    def summary_path(self) -> str:
        return self.path(layout.SUMMARY + self.label)

    @property
    def marker_paths(self) -> list[str]:
        return [self.path(f"{layout.JOB}{job}+{self.label}") for job in self.jobs]

    def statuses(self) -> Iterator[tuple[Name, os.stat_result]]:
        for name in self.names:
            with contextlib.suppress(OSError):  # Some are deleted at exit.
                yield name, os.lstat(self.path(name.text))

    def is_of_job(self, wanted: str) -> bool:
        return any(is_job(job, wanted) for job in self.jobs)


def is_job(job: str, wanted: str) -> bool:
    """ "101" also stands for "101.1" after a requeue, "101.server", and an array's "101_7"."""
    return job == wanted or job.startswith((f"{wanted}.", f"{wanted}_", f"{wanted}["))


def of_run(run: Run) -> StoredRun:
    stored = StoredRun(run.directory, names.in_name(run.id))
    stored.names = list(names.of_run(run.directory, run.id, run.joined))
    return stored


def in_directory(directory: str, levels: int = 0) -> Iterator[StoredRun]:
    """Also look that many levels below it. Skip what cannot be read, such as another user's."""
    found: dict[str, StoredRun] = {}
    below = []

    def run_of(label: str) -> StoredRun:
        return found.get(label) or found.setdefault(label, StoredRun(directory, label))

    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith(layout.JOB) and "+" in entry.name:
                job, _, label = entry.name[len(layout.JOB) :].rpartition("+")
                run_of(label).jobs.append(job)
            elif name := names.parse(entry.name):
                run_of(name.run or "").names.append(name)
            elif levels and entry.name[0] != "." and entry.is_dir(follow_symlinks=False):
                below.append(entry.path)
    yield from found.values()
    for path in below:
        yield from in_directory(path, levels - 1)


def under(directories: Iterable[str]) -> list[StoredRun]:
    found = (run for top in directories for run in in_directory(os.path.abspath(top), _MOST_LEVELS))
    return list({(run.directory, run.label): run for run in found}.values())


def usual_places(pattern: str | None) -> list[str]:
    """Return where runs go by the settings, with every user and every job for %u and %j."""
    chosen = out_pattern.directories(pattern, of_every_user=True) if pattern else []
    return [*chosen, layout.default_root()]
