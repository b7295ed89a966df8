"""Layout and escaping for the text and JSON output of every command."""

from __future__ import annotations

import json
import time
from typing import Any, Iterable, Iterator, Sequence

from forkguard._util.text import printable, short_path, without_ci_commands
from forkguard.catalogue import Advice
from forkguard.records.sites import Frame

SCHEMA = 1  # of every command's JSON


def _line(text: str) -> str:
    text = printable(text)
    # A GitHub runner takes a line that starts with "::" for a workflow command.
    return text.replace(":", "\\x3a", 1) if text.lstrip().startswith("::") else text


def join(lines: Iterable[str]) -> str:
    """Join the lines, escaping anything that could control a terminal or a CI runner."""
    return "".join(f"{_line(line)}\n" for line in lines)


def _with_objects(value: Any) -> Any:
    """json would write a NamedTuple as a list."""
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return {key: _with_objects(item) for key, item in value.items()}
    return [_with_objects(item) for item in value] if isinstance(value, (list, tuple)) else value


def dumps(document: object, indent: int | None = 2) -> str:
    """Return JSON, escaped so that a CI runner finds no command in it."""
    return without_ci_commands(json.dumps(_with_objects(document), indent=indent), "\\u005b") + "\n"


def labelled(label: str, texts: Sequence[str], width: int = 9) -> Iterator[str]:
    for position, text in enumerate(texts):
        yield f"  {'' if position else label:<{width}}{text}"


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def frame_text(frame: Frame) -> str:
    return str(frame._replace(file=short_path(frame.file)))


def traceback_lines(stack: Sequence[Frame]) -> list[str]:
    """Outermost first, in Python's format, which editors and log viewers turn into links."""
    return [f'File "{file}", line {line}, in {function}' for file, line, function in stack[::-1]]


def place_text(frame: Frame, source: str | None) -> str:
    return frame_text(frame) + (f"    {source}" if source else "")


def advice_lines(advice: Advice, fix_label: str = "fix") -> Iterator[str]:
    yield from labelled("why", advice.why)
    yield from labelled(fix_label, advice.fixes)
    yield from labelled("risky", advice.risky)
    yield from labelled("no help", advice.no_help)
