"""Where runs are kept, and the marker files that hold a run's state."""

from __future__ import annotations

import contextlib
import os
import re

from forkguard._util import trusted_paths

RECORD_FORMAT = 1
RUN_ID = re.compile(r"(?:\d{8}-\d{6}-[0-9a-f]{6}|job-[0-9a-f]{12})(?:-[\w-]{1,40})?", re.A)

TURNS = ".turns"  # A directory that numbers successive jobs with the same identity.
LIVE = ".live"  # See csrc/output/live_directory.h.

# The markers are empty files, so they have no format version.
STARTED = ".started"  # Runs are ordered by its modification time.
ENDED = ".ended"  # Created when the run is first known to be over.
OPEN_ENDED = ".open-ended"  # No process can tell when the run is over.
HAS_FINDING = ".has-finding"  # Saves pruning from reading the records again.
OWNERS = ".owners"  # A directory: see liveness.py.
INSTEAD_OF = ".instead-of-"  # A prefix, before the digest of an untrusted directory.
JOB = ".job-"  # A prefix, before BATCH_JOB_ID+RUN_ID. The shim writes it too.

SUMMARY = ".summary-"  # A prefix, before the run's id: see diagnosis/run_summary.py.


def user_directory(variable: str, default: str) -> str:
    """Return forkguard's part of one of the XDG base directories."""
    base = os.environ.get(variable, "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser(default), "forkguard")


def default_root() -> str:
    return os.path.abspath(os.path.join(user_directory("XDG_STATE_HOME", "~/.local/state"), "runs"))


def default_run_ids() -> list[str]:
    """Return the names of the runs that were made without --out, in no order."""
    if trusted_paths.objection(default_root()):
        return []
    try:
        with os.scandir(default_root()) as entries:
            return [
                entry.name
                for entry in entries
                if RUN_ID.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False)
            ]
    except OSError:
        return []


def create_empty(path: str) -> None:
    """Raises FileExistsError if the file exists, so only one process succeeds."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


def touch(path: str) -> None:
    with contextlib.suppress(FileExistsError):
        create_empty(path)


def modified(path: str) -> float:
    """Return the modification time, or 0 if there is no such file."""
    try:
        return os.lstat(path).st_mtime
    except OSError:
        return 0.0


def remove_tree(path: str) -> None:
    if os.path.lexists(path):
        from shutil import rmtree

        rmtree(path, ignore_errors=True)
