"""Reads the settings. A flag or argument wins, then a variable, pyproject.toml, the site file."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
from typing import Any, Callable, Collection, Iterator, Mapping, NamedTuple

from forkguard._util import files, trusted_paths
from forkguard.config.documents import nearest, parse_error, read_file
from forkguard.errors import SettingError

MODES = ("log", "raise", "abort", "spawn", "fix")
WORKER_SOURCES = ("fork", "server")
FAIL_LEVELS = ("error", "warning", "never")
SITE_FILE = "/etc/forkguard.toml"

# `forkguard env` lists here, as "mode=raise,watch=1", the variables that it filled from a file.
FROM_FILES = "FORKGUARD_FROM_FILES"

_MAX_PATH_LENGTH = 3900  # The shim adds a file name, and the kernel takes 4096 bytes.
_MAX_PROJECT_FILE_SIZE = 64 << 20
# Matches tool.forkguard, however it is spelled, up to the next heading.
_OUR_SECTION = r"""(?mx) (?<![^\r\n]) (?:
        [ \t"'\[]* tool [ \t"']* (?:\.|=.*[{,])  # a heading, a dotted key or an inline table
      | [ \t]* \[ [ \t"']* tool [ \t"']* \] .* (?:\n(?!\[).*)*? \n  # a key under [tool]
    ) [ \t"']* forkguard(?![\w-]) (?s:.*?) (?=^[ \t]*\[|\Z)"""
_VARIABLE = r"\$(?:\$|[A-Za-z_]\w*|\{[^}]*\}?)"
_MIN_STALL, _MAX_STALL = 0.1, 365 * 86400
_TRUE_WORDS = ("1", "true", "yes", "on")
_FALSE_WORDS = ("0", "false", "no", "off")


class Settings(NamedTuple):
    mode: str = "log"
    out: str | None = None  # absolute
    fail_on: str | None = None  # Each command has its own default.
    workers: str = "fork"
    verbose: bool = False
    quiet: bool = False
    stall_after: float = 0.0  # seconds; 0 is off
    kill_on_stall: bool = False
    watch: bool = False
    assume: str = ""  # a shipped profile's name, or an absolute path
    baseline: str = ""  # absolute
    allow: tuple[str, ...] = ()


class _Source(NamedTuple):
    values: Mapping[str, object]
    describe: Callable[[str], str]  # Names a setting as the user wrote it, for errors.
    directory: str = ""  # The base of relative paths.


def _choice(value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{value!r} is unknown: {nearest(str(value), choices)}")
    return value


def _boolean(value: object) -> bool:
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


def _value_of_variable(match: re.Match[str]) -> str:
    name = match[0][1:].strip("{}")
    if name == "$":
        return name
    if not re.fullmatch(r"\$\w+|\$\{\w+\}", match[0]):
        raise ValueError(f"{match[0]!r} cannot be expanded: write $NAME or ${{NAME}}")
    if not os.environ.get(name):
        raise ValueError(f"${name} is not set, or is empty; for a dollar sign, write $$")
    return os.environ[name]


def _expanded(text: str, is_from_file: bool) -> str:
    # A flag or a variable may have been expanded already, to a name that has a dollar sign.
    head, dollar, tail = text.rpartition("$")
    is_existing_name = os.path.isabs(text) and os.path.exists(head + dollar + tail.split("/")[0])
    if dollar and is_existing_name and not is_from_file:
        return text
    return re.sub(_VARIABLE, _value_of_variable, os.path.expanduser(text))


def _path(value: object, base: str) -> str:
    if not isinstance(value, (str, bytes, os.PathLike)) or not os.fspath(value):
        raise ValueError(f"{value!r} is not a path")
    path = os.path.abspath(os.path.join(base, _expanded(os.fsdecode(value), bool(base))))
    if "\0" in path or len(os.fsencode(path)) > _MAX_PATH_LENGTH:
        raise ValueError("the path is too long, or holds a NUL")
    return path


def _directory(value: object, base: str) -> str:
    path = _path(value, base)
    # A file that another user planted there must not keep the job from running.
    if os.path.exists(path) and not os.path.isdir(path) and not trusted_paths.objection(path):
        raise ValueError(f"{path!r} is not a directory")
    return path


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


_READERS: dict[str, Callable[[object, str], object]] = {
    "mode": lambda value, _: _choice(value, MODES),
    "out": _directory,
    "fail_on": lambda value, _: _choice(value, FAIL_LEVELS),
    "workers": lambda value, _: _choice(value, WORKER_SOURCES),
    "verbose": lambda value, _: _boolean(value),
    "quiet": lambda value, _: _boolean(value),
    "stall_after": lambda value, _: _seconds(value),
    "kill_on_stall": lambda value, _: _boolean(value),
    "watch": lambda value, _: _boolean(value),
    "assume": _profile,
    "baseline": _file_or_off,
    "allow": lambda value, _: _rules(value),
}


def is_disabled() -> bool:
    try:
        return _boolean(os.environ.get("FORKGUARD_DISABLE") or "0")
    except ValueError as error:
        raise SettingError(f"FORKGUARD_DISABLE: {error}") from None


def _decode(data: bytes) -> str:
    from json import detect_encoding  # It knows the BOMs that Windows writes. tomllib does not.

    return data.decode(detect_encoding(data), "replace")


def _parse_toml(path: str, text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        try:
            import tomli as tomllib
        except ImportError:
            raise SettingError(f"{path}: reading it needs Python 3.11 or tomli") from None
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{path}: not valid TOML: {parse_error(error)}") from None


def _tool_table(document: Mapping[str, Any]) -> object:
    tools = document.get("tool")
    return tools.get("forkguard") if isinstance(tools, dict) else None


def _file_source(path: str, table: object) -> _Source:
    if not isinstance(table, dict):
        raise SettingError(f"{path}: tool.forkguard must be a table")
    for key in table:
        if key.replace("-", "_") not in _READERS:
            keys = [name.replace("_", "-") for name in _READERS]
            raise SettingError(f"{path}: the key {key!r} is unknown: {nearest(key, keys)}")
    return _Source(
        {key.replace("-", "_"): value for key, value in table.items()},
        lambda name: f"{path}: {name.replace('_', '-')}",
        os.path.dirname(path),
    )


def _could_be_planted(path: str) -> bool:
    """Whether another user left this file in a world-writable directory such as /tmp."""
    is_world_writable = os.stat(os.path.dirname(path)).st_mode & stat.S_IWOTH
    return bool(is_world_writable) and os.lstat(path).st_uid not in (0, os.geteuid())


def _our_table(path: str, data: bytes) -> object:
    """Return [tool.forkguard], or None. An error elsewhere in the file must not stop the job."""
    if b"forkguard" not in data.replace(b"\0", b""):  # The usual case needs no slow import.
        return None
    text = _decode(data)
    section = re.search(_OUR_SECTION, text)
    if not section:
        return None
    with contextlib.suppress(SettingError):
        return _tool_table(_parse_toml(path, text))
    padding = "\n" * text.count("\n", 0, section.start())  # Keeps the line numbers in errors true.
    return _tool_table(_parse_toml(path, padding + section[0]))


def _project_source() -> _Source | None:
    directory = files.current_directory()
    while True:
        path, data = os.path.join(directory, "pyproject.toml"), None
        with contextlib.suppress(OSError, SettingError):
            data = None if _could_be_planted(path) else read_file(path, _MAX_PROJECT_FILE_SIZE)
        table = _our_table(path, data or b"")
        if table is not None:
            return _file_source(path, table)
        directory, child = os.path.split(directory)
        if not child:
            return None


def variable(name: str) -> str:
    return f"FORKGUARD_{name.upper()}"


def _variables() -> dict[str, str]:
    return {name: value for name in _READERS if (value := os.environ.get(variable(name)))}


def explicit_variables() -> dict[str, str]:
    """Return the settings in the environment, except those that came from a file."""
    repeated = os.environ.get(FROM_FILES, "").split(",")
    return {name: text for name, text in _variables().items() if f"{name}={text}" not in repeated}


def is_under_run() -> bool:
    """Whether `forkguard run` made this environment, and so put every setting in a variable."""
    return "FORKGUARD_LINEAGE" in os.environ and FROM_FILES not in os.environ


def _sources(given: _Source, is_command: bool) -> Iterator[_Source]:
    yield given
    yield _Source(explicit_variables(), variable)
    # A guarded job has the files' settings in variables already, and may have no TOML reader.
    reads_files = not is_under_run() if is_command else "FORKGUARD_LINEAGE" not in os.environ
    project = _project_source() if reads_files else None
    if project:
        yield project
    # A value that `forkguard env` exported from a file ranks below the current project's file.
    yield _Source(_variables(), variable)
    data = read_file(SITE_FILE) if reads_files else None
    if data:
        document = _parse_toml(SITE_FILE, _decode(data))
        yield _file_source(SITE_FILE, _tool_table(document) or document)


def read(name: str, value: object, origin: str, directory: str = "") -> Any:
    """Check and convert one setting. Errors begin with `origin`."""
    try:
        return _READERS[name](value, directory)
    except (ValueError, OSError, RecursionError) as error:
        raise SettingError(f"{origin}: {error}") from None


def resolve(
    given: Mapping[str, object], *, as_flags: bool = False, default_mode: str = "log"
) -> Settings:
    """Complete the given settings, where None means "not given", and check all of them."""

    def describe(name: str) -> str:
        return f"--{name.replace('_', '-')}" if as_flags else name

    values: dict[str, Any] = {}
    for source in _sources(_Source(given, describe), is_command=as_flags):
        for name, value in source.values.items():
            if value is not None and name not in values:
                values[name] = read(name, value, source.describe(name), source.directory)
    values.setdefault("mode", default_mode)
    if given.get("kill_on_stall") and not values.get("stall_after"):
        raise SettingError(f"{describe('kill_on_stall')} needs {describe('stall_after')} SECONDS")
    return Settings(**values)
