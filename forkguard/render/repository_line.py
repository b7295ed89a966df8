"""Finds the line in the repository that CI should annotate for a finding."""

from __future__ import annotations

import itertools
import os

from forkguard._util import repository
from forkguard._util.masking.source import elided
from forkguard.diagnosis.model import Finding
from forkguard.records.sites import Frame

_MOST_PATH_PARTS = 16
_LARGEST_FILE = 16 << 20  # The shim quotes no line of a larger one.


def _has_line(path: str, number: int, source: str) -> bool:
    lines = repository.read_source(path, _LARGEST_FILE).split("\n")
    line = lines[number - 1] if 0 < number <= len(lines) else ""
    # Records truncate long lines.
    return bool(line) and elided(line).strip().startswith(source.rstrip("."))


def _find_original(where: Frame, source: str | None) -> str | None:
    """Find the file in the repository, if the job ran an installed or mounted copy of it."""
    parts = where.file.split("/")[-_MOST_PATH_PARTS:]
    for start, top in itertools.product(range(len(parts)), ("", "src")):
        path = os.path.join(top, *parts[start:])
        is_same = source and _has_line(path, where.line, source)
        if is_same and (name := repository.relative(os.path.abspath(path))):
            return name
    return None


def line_to_annotate(finding: Finding) -> Frame | None:
    """Return the blamed line, or failing that the nearest of its callers in the repository."""
    where = finding.where
    if not where:
        return None
    name = repository.relative(where.file) or _find_original(where, finding.source)
    if name:
        return where._replace(file=name)
    stack = finding.fork.first.python_stack if finding.fork else ()
    for caller in stack[stack.index(where) :] if where in stack else ():
        if name := repository.relative(caller.file):
            return caller._replace(file=name)
    return None
