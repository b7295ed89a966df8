"""Makes a directory for records in a place that other users may share."""

from __future__ import annotations

import contextlib
import os
import stat

from forkguard._util import out_pattern, trusted_paths
from forkguard.records.runs import layout


def untrusted_reason(directory: str) -> str | None:
    paths = (os.path.join(directory, name) for name in ("", layout.LIVE, layout.TURNS))
    return next(filter(None, map(trusted_paths.objection, paths)), None)


def _share_with_group(directory: str) -> None:
    """In a group's directory, the first member's private subdirectories would lock others out."""
    status = os.stat(directory)
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) != stat.S_IWGRP:
        return
    for path in (os.path.join(directory, name) for name in (layout.LIVE, layout.TURNS)):
        with contextlib.suppress(OSError):
            os.mkdir(path, 0o700)
            descriptor = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                os.fchown(descriptor, -1, status.st_gid)
                os.fchmod(descriptor, 0o1770)
            finally:
                os.close(descriptor)


def make(directory: str) -> str | None:
    """Create the directory. If another user controls it, return the reason instead."""
    reason = untrusted_reason(directory)
    if not reason and not os.path.isdir(directory):
        os.makedirs(directory, 0o700, exist_ok=True)
        return untrusted_reason(directory)  # Another user may have created it first.
    if not reason:
        _share_with_group(directory)
    return reason


def make_shared_levels(pattern: str | None) -> None:
    """Make the directories above a user's or a job's own so that the next user can add one too."""
    own = out_pattern.first_own_level(pattern) if pattern else None
    if not own or trusted_paths.objection(own):
        return
    missing, parent = [], os.path.dirname(own)
    while not os.path.exists(parent):
        missing.append(parent)
        parent = os.path.dirname(parent)
    with contextlib.suppress(OSError):  # begin() reports the error.
        mode = stat.S_IMODE(os.stat(parent).st_mode)
        for level in reversed(missing):
            os.mkdir(level)
            if mode & (stat.S_IWGRP | stat.S_IWOTH):
                os.chmod(level, mode | stat.S_ISVTX)
        os.mkdir(own, 0o700)
