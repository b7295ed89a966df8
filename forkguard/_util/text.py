"""Formats counts and lists for messages, and escapes users' text for a terminal."""

from __future__ import annotations

import os
import re
from typing import Iterable

from forkguard._util import files

_MAX_LISTED_RANGES = 12

# Control characters, undecodable bytes, line separators and changes of writing direction.
_UNPRINTABLE = "[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]"


def without_ci_commands(text: str, bracket: str) -> str:
    """Replace the bracket of "##[", "##vso[" and "##teamcity[", which CI runners execute."""
    if "##" not in text:
        return text
    return re.sub(r"(##[A-Za-z]*)\[", lambda match: match[1] + bracket, text)


def printable(text: str) -> str:
    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        if code < 0x100 or 0xDC80 <= code <= 0xDCFF:
            return f"\\x{code & 0xFF:02x}"
        return f"\\u{code:04x}"

    text = text if text.isprintable() else re.sub(_UNPRINTABLE, escape, text)
    return without_ci_commands(text, "\\x5b")


def counted(count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def duration(seconds: float) -> str:
    if seconds >= 3 * 3600:
        return f"{seconds / 3600:,.0f} h"
    return f"{seconds:.0f} s" if seconds < 180 else f"{seconds / 60:,.0f} min"


def digest(text: str) -> str:
    """Return a short name for the text, usable in a path."""
    from hashlib import sha256

    return sha256(os.fsencode(text)).hexdigest()[:12]


def signal_name(number: int) -> str:
    import signal

    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def short_path(path: str) -> str:
    """Return the path relative to the current directory, if it is inside that directory."""
    here = os.path.join(files.current_directory(), "")
    return path[len(here) :] if here != "/" and path.startswith(here) else path


def some_of(items: list[str], listed: int = 3) -> str:
    rest = len(items) - listed
    return "; ".join(items[:listed] + ([f"and {rest:,} more"] if rest > 0 else []))


def ranks_phrase(ranks: Iterable[int]) -> str:
    """Return "rank 3", "ranks 0, 1" or "ranks 0-7, 12"."""
    ordered = sorted(ranks)
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])

    def describe(first: int, last: int) -> str:
        return str(first) if first == last else f"{first}{', ' if last == first + 1 else '-'}{last}"

    listed = ", ".join(describe(*span) for span in spans[:_MAX_LISTED_RANGES])
    rest = sum(last - first + 1 for first, last in spans[_MAX_LISTED_RANGES:])
    noun = "rank" if len(ordered) == 1 else "ranks"
    return f"{noun} {listed}" + (f" and {rest:,} more" if rest else "")
