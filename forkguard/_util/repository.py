"""Reads a source file, and names it the same way in every checkout of its repository."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from typing import Iterator

from forkguard._util import files

_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib(?:64)?/python3\.\d+t?)/")


def read_source(path: str, max_size: int) -> str:
    """Return "" for a larger file, and for a pipe or a device: opening one has side effects."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= max_size:
            with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
                return file.read(max_size)
    return ""


def installed_name(path: str) -> str | None:
    """Return "torch/cuda/__init__.py" for a file of an installed package, or of Python itself."""
    match = _INSTALLED.match(path)
    return path[match.end() :] if match else None


@functools.lru_cache(maxsize=1024)
def find_upwards(marker: str, directory: str) -> str | None:
    """Return the nearest directory, from this one up, that has an entry named `marker`."""
    if os.path.lexists(os.path.join(directory, marker)):
        return directory
    parent = os.path.dirname(directory)
    return find_upwards(marker, parent) if parent != directory else None


def _roots(path: str) -> Iterator[str | None]:
    """Yield the directories that may be the repository's root, the most likely first."""
    here = files.current_directory()
    yield find_upwards(".git", here)
    yield from (os.environ.get(name) for name in ("GITHUB_WORKSPACE", "CI_PROJECT_DIR"))
    if len(path) < 1024 and "\0" not in path:
        yield find_upwards(".git", os.path.dirname(path))
    yield find_upwards("pyproject.toml", here)
    yield here


def relative(path: str) -> str | None:
    """Return the path relative to the repository's root, or None for a file outside it."""
    if path.startswith("<") or installed_name(path):
        return None
    path = os.path.normpath(path)
    if not os.path.isabs(path):
        return None if path.startswith("../") else path
    for root in _roots(path):
        for form in {root, os.path.realpath(root)} if root and root != "/" else ():
            if path.startswith(os.path.join(form, "")):
                return os.path.relpath(path, form)
    return None
