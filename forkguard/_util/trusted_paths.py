"""Detects paths that another user has created in a world-writable directory such as /tmp.

csrc/output/trusted_paths.c applies the same rules in the shim.
"""

from __future__ import annotations

import functools
import os
import stat

_MAX_SYMLINKS = 40  # as in the kernel


@functools.lru_cache(maxsize=None)
def _our_uid_in(directory: str) -> int | None:
    """Return the owner that our new files get there. NFS, for one, maps root to another uid."""
    probe = os.path.join(directory, f".probe-{os.urandom(8).hex()}")
    try:
        descriptor = os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        owner = os.fstat(descriptor).st_uid
        os.close(descriptor)
        os.unlink(probe)
    except OSError:
        return None
    return owner


def is_foreign(entry: os.stat_result, directory: str) -> bool:
    return entry.st_uid not in (0, os.geteuid()) and entry.st_uid != _our_uid_in(directory)


def _belongs_to_our_group(entry: os.stat_result, parent: os.stat_result) -> bool:
    """Whether a member of our group made this directory. An inherited group proves nothing."""
    is_inherited = parent.st_mode & stat.S_ISGID and entry.st_gid == parent.st_gid
    if not stat.S_ISDIR(entry.st_mode) or entry.st_mode & stat.S_IWOTH or is_inherited:
        return False
    return entry.st_gid != 0 and entry.st_gid in (os.getegid(), *os.getgroups())


def _is_mount_point(entry: os.stat_result, parent: os.stat_result) -> bool:
    return stat.S_ISDIR(entry.st_mode) and entry.st_dev != parent.st_dev


def is_planted(entry: os.stat_result, parent: os.stat_result, directory: str) -> bool:
    """Whether the directory is world-writable and an untrusted user created this entry in it."""
    return bool(
        parent.st_mode & stat.S_IWOTH
        and entry.st_uid != parent.st_uid
        and not _is_mount_point(entry, parent)
        and not _belongs_to_our_group(entry, parent)
        and is_foreign(entry, directory)
    )


def _describe(path: str, entry: os.stat_result) -> str:
    return f"{path} belongs to another user (uid {entry.st_uid})"


def objection(path: str) -> str | None:
    """Return a reason if another user controls a part of this path."""
    names, current, links = os.path.abspath(path).split("/"), "/", 0
    try:
        grandparent = parent = os.stat(current)
        while names and links <= _MAX_SYMLINKS:
            step = os.path.normpath(os.path.join(current, names.pop(0)))
            if step == current:
                continue
            entry = os.lstat(step)
            if len(step) > len(current) and is_planted(entry, parent, current):
                return _describe(step, entry)
            if stat.S_ISLNK(entry.st_mode):
                names[:0] = os.path.join(current, os.readlink(step)).split("/")
                current, parent, links = "/", os.stat("/"), links + 1
            else:
                current, grandparent, parent = step, parent, entry
    except OSError:
        return None  # The rest of the path does not exist yet, so we will create it.
    is_open = parent.st_mode & stat.S_IWOTH and not _is_mount_point(parent, grandparent)
    return _describe(current, parent) if is_open and is_foreign(parent, current) else None
