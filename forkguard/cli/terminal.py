"""Colour and a progress bar, which are used only on a terminal."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from importlib.util import find_spec
from typing import Any, Iterator, TextIO

from forkguard._util import progress
from forkguard._util.text import printable

_PROGRESS_DELAY_SECONDS = 0.5
# The SGR code for each label that can begin a line.
_STYLES = {
    "error:": "1;31",
    "warning:": "1;33",
    "note:": "36",
    "stale:": "36",
    "at ": "1",
    "fix ": "32",
    "for good ": "32",
    "risky ": "33",
    "no help ": "2",
}


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def with_colour(text: str, stream: TextIO) -> str:
    if os.environ.get("NO_COLOR") or not _is_terminal(stream):
        return text
    return re.sub(
        f"(?m)^((?:forkguard: )?(?:  )?)({'|'.join(_STYLES)})",
        lambda match: f"{match[1]}\x1b[{_STYLES[match[2]]}m{match[2]}\x1b[0m",
        text,
    )


def _new_bar() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    console = Console(stderr=True, color_system=None if os.environ.get("NO_COLOR") else "auto")
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(
        *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    )
    bar.add_task("", total=None)
    return bar


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Show a bar only if reading takes long, and erase it afterwards."""
    show_at = time.monotonic() + _PROGRESS_DELAY_SECONDS
    bar = None

    def update(name: str, done: int, total: int | None) -> None:
        nonlocal bar
        if time.monotonic() >= show_at:
            bar = bar or stack.enter_context(_new_bar())
            description = f"reading {printable(name)[-40:]}"
            bar.update(bar.task_ids[0], description=description, completed=done, total=total)

    with contextlib.ExitStack() as stack:
        if _is_terminal(sys.stderr) and find_spec("rich"):  # A bundle does not include rich.
            progress.listeners.append(update)
            stack.callback(progress.listeners.remove, update)
        yield
