"""Directories in /tmp with the records of processes that changed from root to another user.

A `.moved` file among the run's records points to each one. See csrc/output/user_directory.h.
"""

from __future__ import annotations

import contextlib
import os
import stat
from typing import Iterable

from forkguard._util import processes, trusted_paths
from forkguard._util.files import list_directory
from forkguard.records.runs import layout, liveness, names
from forkguard.records.runs.names import Name


def path_of(marker: Name) -> str:
    return f"/tmp/forkguard-{marker.run}-{marker.user}"


def may_exist(run_id: str) -> bool:
    """A cheap check that saves listing the run's directory, which may hold many old files."""
    prefix = f"forkguard-{names.in_name(run_id)}-"
    return os.geteuid() == 0 and any(name.startswith(prefix) for name in list_directory("/tmp"))


def is_here(marker: Name) -> bool:
    """Whether the directory is on this host. If it was removed, another user may own the name."""
    try:
        status = os.lstat(path_of(marker))
    except OSError:
        return False
    is_users = stat.S_ISDIR(status.st_mode) and status.st_uid == marker.user
    return is_users and processes.is_here(marker.host or "")


def _append(name: Name, source: int, user: int | None, directory: str) -> None:
    """This runs as root, so it follows no link and copies only files that the user owns."""
    safe_flags = os.O_NOFOLLOW | os.O_NONBLOCK
    with open(os.open(name.text, os.O_RDONLY | safe_flags, dir_fd=source), "rb") as reader:
        status = os.fstat(reader.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_uid != user:
            return
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | safe_flags
        with open(os.open(os.path.join(directory, name.text), flags, 0o600), "wb") as writer:
            if trusted_paths.is_foreign(os.fstat(writer.fileno()), directory):
                raise PermissionError(name.text)
            writer.writelines(iter(lambda: reader.read(1 << 20), b""))
    os.unlink(name.text, dir_fd=source)


def collect(directory: str, records: Iterable[Name]) -> None:
    """Move the users' records to the run's directory, unless they are still being written."""
    for marker in (name for name in records if name.user is not None and is_here(name)):
        path = path_of(marker)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            source = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, source)
            user_files = [
                name for name in names.of_run(path, marker.run or "", 0) if name.user is None
            ]
            if not liveness.has_living_writer(path, user_files):
                for name in user_files:
                    _append(name, source, marker.user, directory)
                layout.remove_tree(path)
                os.unlink(os.path.join(directory, marker.text))


def remove(records: Iterable[Name]) -> None:
    for marker in (name for name in records if name.user is not None and is_here(name)):
        layout.remove_tree(path_of(marker))
