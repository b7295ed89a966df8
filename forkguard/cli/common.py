"""What the commands share: argument parsing with one-line errors, and output."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from typing import NoReturn, TextIO

from forkguard._util.text import printable
from forkguard.cli import terminal
from forkguard.errors import SettingError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, examples: str, usage: str | None = None):
        super().__init__(
            prog=f"forkguard {command}",
            usage=usage,
            description=description,
            epilog=f"examples:\n{examples}",
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, width=96),
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise SettingError(f"{message} (see {self.prog} --help)")

    def print_help(self, file: object = None) -> None:
        write(sys.stdout, self.format_help())

    def add_fail_on(self) -> None:
        meaning = "exit 1 on a finding of this level: error (the default), warning or never"
        self.add_argument("--fail-on", metavar="LEVEL", help=meaning)

    def add_switch(self, *flags: str, help: str) -> None:
        """Add a flag that defaults to None, so that a variable or pyproject.toml can set it."""
        self.add_argument(*flags, action="store_const", const=True, help=help)


def write(stream: TextIO | None, text: str) -> None:
    """Write the text, escaping what the stream cannot encode. A closed pipe is not an error."""
    if stream is None:
        return
    text = terminal.with_colour(text, stream)
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        # Python flushes again at exit, and a second failure would change the exit status.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is not sys.stderr and not isinstance(error, BrokenPipeError):
            raise


def say(message: str) -> None:
    write(sys.stderr, f"forkguard: {printable(message)}\n")
