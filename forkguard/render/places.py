"""Finds the line of the repository that a finding should be shown on."""

from __future__ import annotations

import itertools
import os

from forkguard._util import repository
from forkguard._util.masking.source import elided
from forkguard.diagnosis.model import Finding
from forkguard.records.sites import Frame

_DEEPEST_TAIL = 16
_LARGEST_FILE = 16 << 20  # The shim quotes no line of a larger one.


def _holds(path: str, number: int, source: str) -> bool:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST_FILE:
            return False
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            line = next(itertools.islice(file, number - 1, None), "")
    except (OSError, ValueError):
        return False
    return elided(line).strip().startswith(source.rstrip("."))  # A record cuts a long line short.


def _original(where: Frame, source: str) -> str | None:
    """The job may have run a copy: installed by pip, mounted in a container, or on a cluster."""
    parts = where.file.split("/")[-_DEEPEST_TAIL:]
    for start, top in itertools.product(range(len(parts)), ("", "src")):
        path = os.path.join(top, *parts[start:])
        if _holds(path, where.line, source) and (
            name := repository.relative(os.path.abspath(path))
        ):
            return name
    return None


def line_to_mark(finding: Finding) -> Frame | None:
    """Return the blamed line, or failing that the nearest of its callers in the repository."""
    where = finding.where
    if not where:
        return None
    name = repository.relative(where.file) or (finding.source and _original(where, finding.source))
    if name:
        return where._replace(file=name)
    stack = finding.fork.first.python_stack if finding.fork else ()
    for caller in stack[stack.index(where) :] if where in stack else ():
        if name := repository.relative(caller.file):
            return caller._replace(file=name)
    return None
