"""Finds the logs in a directory, and the rank that a log's name gives."""

from __future__ import annotations

import functools
import glob
import os
import re
from typing import NamedTuple

_MAX_DEPTH = 100
_LOG_NAME = re.compile(r"(?<![a-z])(?:logs?|txt|(?:std)?(?:out|err))(?:\.\w{1,4}){0,2}$", re.I)
_RANK_IN_PATH = re.compile(
    r"(?:(?<![a-z])(?<!local_)(?:rank|task|workerlog)[._-]?|attempt_\d+/)(\d{1,7})(?!\d)"
    r"[^/]*(?:/(?:std)?(?:err|out|log)[^/]*)?$",
    re.I,
)
_ONLY_A_RANK = re.compile(
    r"(?:^|/)(?:(?:std)?(?:err|out|log)[._-])?(?:(?:rank|workerlog)[._-]?|attempt_\d+/)\d+"
    r"(?:[._-](?:std)?(?:err|out|log))?(?:\.[a-z\d]+)*(?:/[^/]*)?$",
    re.I,
)


class Listing(NamedTuple):
    files: list[str]
    skipped: list[str]  # hidden, special, or a link that leads back up
    errors: list[OSError]


def list_directory(directory: str) -> Listing:
    """Follow links too: the folder of each node is often a link to that node's scratch space."""
    listing, visited = Listing([], [], []), set()
    top = os.path.join(os.path.realpath(directory), "")
    for parent, folders, names in os.walk(
        directory, onerror=listing.errors.append, followlinks=True
    ):
        real = os.path.join(os.path.realpath(parent), "")
        is_hidden = parent != directory and os.path.basename(parent).startswith(".")
        # A link to a directory above this one would bring in the logs of other jobs.
        if is_hidden or real in visited or (real != top and top.startswith(real)):
            listing.skipped.append(parent)
            folders.clear()
            continue
        visited.add(real)
        folders.sort()
        if folders and parent[len(directory) :].count("/") >= _MAX_DEPTH:
            listing.errors.append(OSError(0, f"it is nested more than {_MAX_DEPTH} deep", parent))
            folders.clear()
        for name in names:
            path = os.path.join(parent, name)
            # Opening a FIFO would hang. A broken link stays, so that opening it reports the error.
            is_special = os.path.exists(path) and not os.path.isfile(path)
            (listing.skipped if is_special or name.startswith(".") else listing.files).append(path)
    listing.files.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(12), path))
    return listing


def is_named_like_a_log(path: str) -> bool:
    return bool(_LOG_NAME.search(os.path.basename(path)))


@functools.lru_cache(maxsize=64)
def _exists(pattern: str) -> bool:
    return any(glob.iglob(pattern))


def rank_in_path(path: str) -> int | None:
    """The number in "lora_rank16.log" or "task-202603.log" is no rank.

    So a number counts only if the name says nothing else, as in "rank-3.log", or if the file is
    one of a series that starts at 0. The other numbers in the name (host, pid) may differ there.
    """
    match = _RANK_IN_PATH.search(path)
    if not match:
        return None
    start = path.rfind("/", 0, match.start()) + 1
    before, after = (
        re.sub(r"\d+", "*", glob.escape(part))
        for part in (path[start : match.start(1)], path[match.end(1) :])
    )
    firsts = (glob.escape(path[:start]) + before + z + after for z in ("0", "0" * len(match[1])))
    return int(match[1]) if _ONLY_A_RANK.search(path) or any(map(_exists, firsts)) else None
