"""Where runs are kept, and the empty files that say what state a run is in."""

from __future__ import annotations

import os
import re

from forkguard._util import trusted_paths

RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}|job-[0-9a-f]{12}")

TURNS = ".turns"
LIVE = ".live"  # See csrc/output/live_directory.h.

# These are empty, so they have no format.
STARTED = ".started"  # Its time orders the runs.
ENDED = ".ended"  # Its time is when the run was first known to be over.
OPEN_ENDED = ".open-ended"  # Nobody can tell when the run is over.
HAS_FINDING = ".has-finding"  # Spares pruning a second reading of the records.
OWNERS = ".owners"  # A directory: see liveness.py.
INSTEAD_OF = ".instead-of-"  # and the digest of the directory that was refused
JOB = ".job-"  # and the batch job's id, "+" and the run's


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
    """Raises FileExistsError if somebody else was first."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


def modified(path: str) -> float:
    """Return 0 if there is no such file."""
    try:
        return os.lstat(path).st_mtime
    except OSError:
        return 0.0


def remove_tree(path: str) -> None:
    if os.path.lexists(path):
        from shutil import rmtree

        rmtree(path, ignore_errors=True)
