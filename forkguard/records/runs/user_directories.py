"""The records of processes that changed from root to another user: csrc/output/user_directory.h.
A `.moved` file among a run's records stands for each such directory."""

from __future__ import annotations

import contextlib
import os
import stat
from typing import Iterable

from forkguard._util import processes, trusted_paths
from forkguard.records.runs import layout, liveness, names
from forkguard.records.runs.names import Name


def path_of(marker: Name) -> str:
    return f"/tmp/forkguard-{marker.run}-{marker.user}"


def may_exist(run_id: str) -> bool:
    """Spares a look through a directory that may hold a great many old files."""
    prefix = f"forkguard-{names.in_name(run_id)}-"
    try:
        return os.geteuid() == 0 and any(name.startswith(prefix) for name in os.listdir("/tmp"))
    except OSError:
        return False


def is_here(marker: Name) -> bool:
    """Once the directory is gone, anybody could make another of its name."""
    try:
        status = os.lstat(path_of(marker))
    except OSError:
        return False
    is_users = stat.S_ISDIR(status.st_mode) and status.st_uid == marker.user
    return is_users and processes.is_here(marker.host or "")


def _append(name: Name, source: int, user: int | None, directory: str) -> None:
    """Follow no link, and copy only what the user owns: we are root."""
    careful = os.O_NOFOLLOW | os.O_NONBLOCK
    with open(os.open(name.text, os.O_RDONLY | careful, dir_fd=source), "rb") as theirs:
        status = os.fstat(theirs.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_uid != user:
            return
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | careful
        with open(os.open(os.path.join(directory, name.text), flags, 0o600), "wb") as ours:
            if trusted_paths.is_foreign(os.fstat(ours.fileno()), directory):
                raise PermissionError(name.text)
            ours.writelines(iter(lambda: theirs.read(1 << 20), b""))
    os.unlink(name.text, dir_fd=source)


def collect(directory: str, records: Iterable[Name]) -> None:
    """Move them to the run's own directory, unless they are still being written."""
    for marker in (name for name in records if name.user is not None and is_here(name)):
        path = path_of(marker)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            source = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, source)
            theirs = [name for name in names.of_run(path, marker.run or "", 0) if name.user is None]
            if not liveness.has_living_writer(path, theirs):
                for name in theirs:
                    _append(name, source, marker.user, directory)
                layout.remove_tree(path)
                os.unlink(os.path.join(directory, marker.text))


def remove(records: Iterable[Name]) -> None:
    for marker in (name for name in records if name.user is not None and is_here(name)):
        layout.remove_tree(path_of(marker))
