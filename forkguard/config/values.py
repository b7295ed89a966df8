"""Checks and converts the value of each setting. A bad one raises ValueError."""

from __future__ import annotations

import os
import re
from typing import Callable, Collection

from forkguard._util import files, out_pattern, trusted_paths
from forkguard.config import hook
from forkguard.config.documents import nearest

MODES = ("log", "raise", "abort", "spawn", "fix")
WORKER_SOURCES = ("fork", "server")
FAIL_LEVELS = ("error", "warning", "never")

_MAX_COMMAND_LENGTH = 1000
_MAX_PATH_LENGTH = 3900  # The shim adds a file name, and the kernel takes 4096 bytes.
_VARIABLE = r"\$(?:\$|[A-Za-z_]\w*|\{[^}]*\}?)"
_MIN_STALL, _MAX_STALL = 0.1, 365 * 86400
_TRUE_WORDS = ("1", "true", "yes", "on")
_FALSE_WORDS = ("0", "false", "no", "off")


def _choice(value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{value!r} is unknown: {nearest(str(value), choices)}")
    return value


def boolean(value: object) -> bool:
    word = str(value).lower()
    if word not in _TRUE_WORDS + _FALSE_WORDS:
        raise ValueError(f"{value!r} is neither true nor false")
    return word in _TRUE_WORDS


def _seconds(value: object) -> float:
    if str(value).lower() in ("off", "false"):
        return 0.0
    try:
        seconds = float(str(value))
    except ValueError:
        raise ValueError(f"{value!r} is no number of seconds, nor off") from None
    if not _MIN_STALL <= seconds <= _MAX_STALL:
        raise ValueError(f"{value!r} must be between {_MIN_STALL} seconds and a year, or off")
    return seconds


def _days(value: object) -> float:
    if not re.fullmatch(r"off|(?=.*[1-9])\d{1,5}(\.\d+)?", str(value), re.A):
        raise ValueError(f"{value!r} is no number of days above 0, nor off")
    return 0.0 if value == "off" else float(str(value))


def _size(value: object) -> int:
    match = re.fullmatch(
        r"(?=.*[1-9])(\d{1,9}(?:\.\d+)?) ?([KMGT])(?:i?B)?", str(value), re.A | re.I
    )
    if not match and value != "off":
        raise ValueError(f"{value!r} is no size such as 500M or 2G, nor off")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2].upper())) or 1 if match else 0


def _hook(value: object, base: str) -> hook.Hook | None:
    if isinstance(value, hook.Hook) or value == hook.OFF:
        return value if isinstance(value, hook.Hook) else None
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(f"{value!r:.80} is no command for the shell, nor off")
    if len(value) > _MAX_COMMAND_LENGTH:
        raise ValueError(f"it has over {_MAX_COMMAND_LENGTH:,} characters: put it in a script")
    return hook.Hook(value, base or files.current_directory())


def _value_of_variable(match: re.Match[str]) -> str:
    name = match[0][1:].strip("{}")
    if name == "$":
        return name
    if not re.fullmatch(r"\$\w+|\$\{\w+\}", match[0]):
        raise ValueError(f"{match[0]!r} cannot be expanded: write $NAME or ${{NAME}}")
    if not os.environ.get(name):
        raise ValueError(f"${name} is not set, or is empty; for a dollar sign, write $$")
    return os.environ[name]


def _expanded(text: str, is_from_file: bool, quote: Callable[[str], str]) -> str:
    # A flag or a variable may have been expanded already, to a name that has a $ or a %.
    head, dollar, tail = text.rpartition("$")
    name = head + dollar + tail.split("/")[0] if dollar else text
    if os.path.isabs(text) and not is_from_file and os.path.exists(name):
        return quote(text) if os.path.exists(text) else text
    home, slash, rest = text.partition("/") if text.startswith("~") else ("", "", text)
    rest = re.sub(_VARIABLE, lambda match: quote(_value_of_variable(match)), rest)
    return quote(os.path.expanduser(home)) + slash + rest


def _path(value: object, base: str, quote: Callable[[str], str] = str) -> str:
    """`quote` is applied to each part that the user did not write."""
    if not isinstance(value, (str, bytes, os.PathLike)) or not os.fspath(value):
        raise ValueError(f"{value!r} is not a path")
    path = _expanded(os.fsdecode(value), bool(base), quote)
    path = os.path.normpath(
        path if os.path.isabs(path) else f"{quote(os.path.abspath(base)).rstrip('/')}/{path}"
    )
    if "\0" in path or len(os.fsencode(path)) > _MAX_PATH_LENGTH:
        raise ValueError("the path is too long, or holds a NUL")
    return path


def _directory_pattern(value: object, base: str) -> str:
    pattern = _path(value, base, out_pattern.literal)
    path = out_pattern.expand(pattern)
    # A file that another user planted there must not keep the job from running.
    if os.path.exists(path) and not os.path.isdir(path) and not trusted_paths.objection(path):
        raise ValueError(f"{path!r} is not a directory")
    return pattern


def _file_or_off(value: object, base: str) -> str:
    return "" if value == "off" else _path(value, base)


def _profile(value: object, base: str) -> str:
    from forkguard.config.profiles import SHIPPED

    return value if isinstance(value, str) and value in SHIPPED else _file_or_off(value, base)


def _rules(value: object) -> tuple[str, ...]:
    rules = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(rules, (list, tuple)):
        raise ValueError(f'{value!r} is no list such as ["pkg.data", "pkg.io:save"]')
    for rule in rules:
        if not isinstance(rule, str) or not re.fullmatch(r"[\w.*?-]+|[\w.*?-]*:[\w.*?<>]+", rule):
            raise ValueError(f"{rule!r} is neither MODULE nor MODULE:FUNCTION")
    return tuple(rules)


# The second argument is the directory of the file that holds the value, if any.
READERS: dict[str, Callable[[object, str], object]] = {
    "mode": lambda value, _: _choice(value, MODES),
    "out": _directory_pattern,
    "fail_on": lambda value, _: _choice(value, FAIL_LEVELS),
    "workers": lambda value, _: _choice(value, WORKER_SOURCES),
    "verbose": lambda value, _: boolean(value),
    "quiet": lambda value, _: boolean(value),
    "stall_after": lambda value, _: _seconds(value),
    "kill_on_stall": lambda value, _: boolean(value),
    "watch": lambda value, _: boolean(value),
    "assume": _profile,
    "baseline": _file_or_off,
    "allow": lambda value, _: _rules(value),
    "on_finding": _hook,
    "keep_days": lambda value, _: _days(value),
    "keep_size": lambda value, _: _size(value),
}
