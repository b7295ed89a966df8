"""Source lines beyond the recorded one.

Records may come from anybody, and the page may go to anybody. So a record cannot have just any
file quoted: only a Python file of the project at hand, which has the recorded text at that line.
"""

from __future__ import annotations

import functools
import os
import stat
import textwrap
from typing import NamedTuple

from forkguard._util.masking.source import ELLIPSIS, elided
from forkguard.records.sites import Frame

_SUFFIXES = (".py", ".pyx")
_LARGEST_FILE = 2 << 20
_AROUND = 3
_SHORTEST_PROOF = 6  # Anybody can guess an empty line, or "pass".
_CUT_FROM = 110  # bytes. The shim ends a longer line with "...".
_LONGEST_LINE = 200


class Line(NamedTuple):
    number: int
    text: str


def _project() -> str:
    """The repository that the current directory is in, or else that directory."""
    here = directory = os.getcwd()
    while directory != "/" and not os.path.lexists(os.path.join(directory, ".git")):
        directory = os.path.dirname(directory)
    return here if directory == "/" else directory


@functools.lru_cache(maxsize=32)
def _lines_of(file: str) -> tuple[str, ...]:
    try:
        path = os.path.realpath(file)
        if not (path.endswith(_SUFFIXES) and path.startswith(f"{_project()}/")):
            return ()
        status = os.stat(path)  # Even to open a pipe or a device has effects.
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE:
            return ()
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as opened:
            text = opened.read(_LARGEST_FILE)
    except (OSError, ValueError):
        return ()
    return tuple(elided(text).rstrip("\n").split("\n"))


def _agreeing(where: Frame, recorded: str | None) -> tuple[str, ...]:
    """Return the file's lines, if it still has the recorded one."""
    if not recorded or len(recorded.strip()) < _SHORTEST_PROOF:
        return ()
    lines = _lines_of(where.file)
    if not 0 < where.line <= len(lines):
        return ()
    now = lines[where.line - 1].replace("\t", " ").lstrip(" ")
    is_cut = recorded.endswith(ELLIPSIS) and len(recorded.encode(errors="replace")) >= _CUT_FROM
    return lines if now == recorded or (is_cut and now.startswith(recorded[:-3])) else ()


def _shown(line: str) -> str:
    text = line[: 2 * _LONGEST_LINE].expandtabs(4)
    return text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}..."


def around(where: Frame, recorded: str | None) -> list[Line]:
    """Return the recorded line, among its neighbours if they may be shown."""
    lines = _agreeing(where, recorded)
    if not lines:
        return [Line(where.line, recorded)] if recorded else []
    numbers = range(max(1, where.line - _AROUND), min(len(lines), where.line + _AROUND) + 1)
    shown = (_shown(lines[number - 1]) for number in numbers)
    texts = textwrap.dedent("\n".join(shown))
    excerpt = [Line(*pair) for pair in zip(numbers, texts.split("\n"))]
    written = [at for at, line in enumerate(excerpt) if line.text or line.number == where.line]
    return excerpt[written[0] : written[-1] + 1]


def of_frame(frame: Frame, where: Frame | None, recorded: str | None) -> str | None:
    """Return a frame's line. The recorded line vouches only for the file that it is in."""
    if frame == where:
        return recorded
    lines = _agreeing(where, recorded) if where and where.file == frame.file else ()
    if not 0 < frame.line <= len(lines):
        return None
    is_in_function = frame.function.startswith("<") or any(
        f"def {frame.function}" in line or f"class {frame.function}" in line
        for line in lines[: frame.line]
    )
    return _shown(lines[frame.line - 1]).strip() if is_in_function else None
