"""Tells what another user has put in a place such as /tmp. csrc/output/trusted_paths.c agrees."""

from __future__ import annotations

import functools
import os
import stat

_MOST_LINKS = 40  # as in the kernel


@functools.lru_cache(maxsize=None)
def _our_uid_in(directory: str) -> int | None:
    """A file server may give our files another owner, as NFS does with root's."""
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


def _is_of_our_group(entry: os.stat_result, parent: os.stat_result) -> bool:
    is_inherited = parent.st_mode & stat.S_ISGID and entry.st_gid == parent.st_gid
    if not stat.S_ISDIR(entry.st_mode) or entry.st_mode & stat.S_IWOTH or is_inherited:
        return False
    return entry.st_gid != 0 and entry.st_gid in (os.getegid(), *os.getgroups())


def _is_mounted(entry: os.stat_result, parent: os.stat_result) -> bool:
    return stat.S_ISDIR(entry.st_mode) and entry.st_dev != parent.st_dev


def is_planted(entry: os.stat_result, parent: os.stat_result, directory: str) -> bool:
    """Whether anybody could have put this entry into the directory, and a stranger has."""
    return bool(
        parent.st_mode & stat.S_IWOTH
        and entry.st_uid != parent.st_uid
        and not _is_mounted(entry, parent)
        and not _is_of_our_group(entry, parent)
        and is_foreign(entry, directory)
    )


def _blame(path: str, entry: os.stat_result) -> str:
    return f"{path} belongs to another user (uid {entry.st_uid})"


def objection(path: str, inside: tuple[str, ...] = ()) -> str | None:
    """Return why a stranger has a say in this directory, or in the named entries of it."""
    names, here, links = os.path.abspath(path).split("/"), "/", 0
    try:
        above = parent = os.stat(here)
        while names and links <= _MOST_LINKS:
            step = os.path.normpath(os.path.join(here, names.pop(0)))
            if step == here:
                continue
            entry = os.lstat(step)
            if len(step) > len(here) and is_planted(entry, parent, here):
                return _blame(step, entry)
            if stat.S_ISLNK(entry.st_mode):
                names[:0] = os.path.join(here, os.readlink(step)).split("/")
                here, parent, links = "/", os.stat("/"), links + 1
            else:
                here, above, parent = step, parent, entry
    except OSError:
        return None  # What is not there yet will be ours.
    if not parent.st_mode & stat.S_IWOTH:
        return None
    if not _is_mounted(parent, above) and is_foreign(parent, here):
        return _blame(here, parent)
    for step in (os.path.join(here, name) for name in inside):
        try:
            entry = os.lstat(step)
        except OSError:
            continue
        if is_planted(entry, parent, here):
            return _blame(step, entry)
    return None
