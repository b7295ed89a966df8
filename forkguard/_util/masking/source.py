"""Elides the string literals and comments of Python source.

A secret looks like any other string, so only words known to be harmless are kept. The shim has
the same rules in csrc/stacks/python/elision.c and takes this word list; a test compares the two.
"""

from __future__ import annotations

import re

ELLIPSIS = "..."

# Programs, their commonest subcommands and well-known arguments. None is a default password.
HARMLESS_WORDS = r"""
    aws bash cat cc cmake cp curl date df docker du echo env false ffmpeg free g++ gcc gcloud git
    grep gsutil gzip hostname kubectl ldconfig ls lscpu make mkdir mpiexec mpirun mv ninja nproc
    nvcc nvidia-smi pip ps python python3 rm rsync sbatch scontrol scp sh sleep squeue srun ssh
    tar torchrun touch true uname unzip wandb wget which /bin/bash /bin/sh /bin/true /dev/null
    HEAD clone describe diff freeze install login rev-parse run s3 show status sync
    __main__ ascii cpu cuda fork forkserver gloo loky mpi nccl rb spawn utf-8 wb \n . / , | &&
""".split()  # noqa: SIM905

HARMLESS_WORD = rf"-?[A-Za-z0-9]|--[a-z-]{{0,30}}|{'|'.join(map(re.escape, HARMLESS_WORDS))}"
_HARMLESS_PREFIX = rf"(?s)\A((?:[ =]|(?:{HARMLESS_WORD})(?![^ =]))*)(.*)"
_FORMAT_PREFIX = r"(?<![A-Za-z0-9_])(?:[rR]?[fFtT]|[fFtT][rR])\Z"
_QUOTE = r"""'{3}|"{3}|['"]"""
_MAX_NESTING = 8


def _harmless_prefix(text: str) -> str:
    """Keep the leading harmless words, and replace the rest by an ellipsis."""
    return re.sub(_HARMLESS_PREFIX, lambda parts: parts[1] + ELLIPSIS * bool(parts[2]), text)


def _literal_end(source: str, start: int, quote: str, nesting: int = 0) -> tuple[int, bool]:
    """Return where the literal that opens at `start` ends, and whether its quote closes it."""
    is_format_string = nesting < _MAX_NESTING and re.search(
        _FORMAT_PREFIX, source[max(start - 3, 0) : start]
    )
    in_text = re.compile(rf"(?s)\\.|{quote}|\n" + (r"|\{\{?" if is_format_string else ""))
    in_field = re.compile(rf"[{{}}]|{_QUOTE}")
    at, braces = start + len(quote), 0
    while match := (in_field if braces else in_text).search(source, at):
        token, at = match[0], match.end()
        if token in ("{", "}"):
            braces += 1 if token == "{" else -1
        elif braces:
            at, is_closed = _literal_end(source, match.start(), token, nesting + 1)
            braces *= is_closed  # An unpaired quote is a format's fill character.
        elif token == quote:
            return at, True
        elif token == "\n" and len(quote) == 1:
            return match.start(), False
    return len(source), False


def _elided_literal(literal: str, quote: str, is_closed: bool) -> str:
    lines = literal.count("\n") + 1
    if is_closed and lines == 1:
        return quote + _harmless_prefix(literal[len(quote) : -len(quote)]) + quote
    # Repeat the opening quote on each line, so that a line can be quoted alone.
    return "\n".join([quote + ELLIPSIS] * lines) + quote * is_closed


def elided(source: str) -> str:
    """Every line keeps its number. Eliding again changes nothing."""
    parts, at = [], 0
    opening = re.compile(f"#.*|{_QUOTE}")
    while match := opening.search(source, at):
        parts.append(source[at : match.start()])
        at = match.end()
        if match[0][0] != "#":
            at, is_closed = _literal_end(source, match.start(), match[0])
            parts.append(_elided_literal(source[match.start() : at], match[0], is_closed))
    parts.append(source[at:])
    return "\n".join(line.rstrip(" \t") for line in "".join(parts).split("\n"))
