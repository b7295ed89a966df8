"""Reads the source lines around a recorded line, for the HTML report.

Records may be untrusted and the page may be shared, so a record must not be able to quote any file
it likes. Only a Python file of the current project is read, and only if it has the recorded text
at the recorded line.
"""

from __future__ import annotations

import functools
import os
import textwrap
from typing import NamedTuple

from forkguard._util import repository
from forkguard._util.masking.source import ELLIPSIS, elided
from forkguard.records.sites import Frame

_SUFFIXES = (".py", ".pyx")
_LARGEST_FILE = 2 << 20
_CONTEXT_LINES = 3
_SHORTEST_MATCH = 6  # A forged record could guess a shorter line, such as "pass".
_TRUNCATED_FROM = 110  # bytes. The shim truncates a longer line, and adds "...".
_LONGEST_LINE = 200


class Line(NamedTuple):
    number: int
    text: str


@functools.lru_cache(maxsize=32)
def _lines_of(file: str) -> tuple[str, ...]:
    try:
        path = os.path.realpath(file)
        project = repository.find_upwards(".git", os.getcwd()) or os.getcwd()
    except (OSError, ValueError):
        return ()
    is_allowed = path.endswith(_SUFFIXES) and path.startswith(f"{project}/")
    text = repository.read_source(path, _LARGEST_FILE) if is_allowed else ""
    return tuple(elided(text).rstrip("\n").split("\n"))


def _verified_lines(where: Frame, recorded: str | None) -> tuple[str, ...]:
    """Return the file's lines, if it still has the recorded one."""
    if not recorded or len(recorded.strip()) < _SHORTEST_MATCH:
        return ()
    lines = _lines_of(where.file)
    if not 0 < where.line <= len(lines):
        return ()
    now = lines[where.line - 1].replace("\t", " ").lstrip(" ")
    is_cut = (
        recorded.endswith(ELLIPSIS) and len(recorded.encode(errors="replace")) >= _TRUNCATED_FROM
    )
    return lines if now == recorded or (is_cut and now.startswith(recorded[:-3])) else ()


def _shown(line: str) -> str:
    text = line[: 2 * _LONGEST_LINE].expandtabs(4)
    return text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}..."


def around(where: Frame, recorded: str | None) -> list[Line]:
    """Return the recorded line, with the lines around it if the file may be read."""
    lines = _verified_lines(where, recorded)
    if not lines:
        return [Line(where.line, recorded)] if recorded else []
    numbers = range(
        max(1, where.line - _CONTEXT_LINES), min(len(lines), where.line + _CONTEXT_LINES) + 1
    )
    shown = (_shown(lines[number - 1]) for number in numbers)
    texts = textwrap.dedent("\n".join(shown))
    excerpt = [Line(*pair) for pair in zip(numbers, texts.split("\n"))]
    non_blank = [at for at, line in enumerate(excerpt) if line.text or line.number == where.line]
    return excerpt[non_blank[0] : non_blank[-1] + 1]


def of_frame(frame: Frame, where: Frame | None, recorded: str | None) -> str | None:
    """Return a frame's line. Only the file that has the recorded line may be read."""
    if frame == where:
        return recorded
    lines = _verified_lines(where, recorded) if where and where.file == frame.file else ()
    if not 0 < frame.line <= len(lines):
        return None
    is_in_function = frame.function.startswith("<") or any(
        f"def {frame.function}" in line or f"class {frame.function}" in line
        for line in lines[: frame.line]
    )
    return _shown(lines[frame.line - 1]).strip() if is_in_function else None
