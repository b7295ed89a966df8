"""Colour and a progress bar, which are used only on a terminal."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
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


class _ProgressBar:
    """Appears only if reading takes long, and is erased afterwards."""

    def __init__(self) -> None:
        self._show_at = time.monotonic() + _PROGRESS_DELAY_SECONDS
        self._progress: Any = None
        self._task: Any = None

    def _show(self) -> None:
        try:
            from rich import console, progress
        except ImportError:  # A bundle does not include rich.
            self._show_at = float("inf")
            return
        colours: Any = None if os.environ.get("NO_COLOR") else "auto"
        self._progress = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            console=console.Console(stderr=True, color_system=colours),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("", total=None)
        self._progress.start()

    def update(self, name: str, done: int, total: int | None) -> None:
        if not self._progress and time.monotonic() >= self._show_at:
            self._show()
        if self._progress:
            description = f"reading {printable(name)[-40:]}"
            self._progress.update(self._task, description=description, completed=done, total=total)

    def close(self) -> None:
        if self._progress:
            self._progress.stop()


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    bar = _ProgressBar()
    progress.listeners[:] = [bar.update] if _is_terminal(sys.stderr) else []
    try:
        yield
    finally:
        progress.listeners.clear()
        bar.close()
