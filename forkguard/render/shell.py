"""Lines for the user to paste into a shell."""

from __future__ import annotations

import os
import re
import shlex

_PLAIN = re.compile(r"[\w^,.:/+-]+", re.ASCII)


def quoted(value: str) -> str:
    if _PLAIN.fullmatch(value):
        return value
    if value.isascii() and value.isprintable():
        return shlex.quote(value)
    if value.endswith("\n"):  # $(...) would drop it.
        return quoted(value[:-1]) + "'\n'"
    # Use octal escapes, so that the line is printable and the shell restores the exact bytes.
    escaped = (chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:03o}" for b in os.fsencode(value))
    return f"\"$(printf '{''.join(escaped)}')\""


def assignment(name: str, value: str | None) -> str:
    return f"unset {name}" if value is None else f"export {name}={quoted(value)}"
