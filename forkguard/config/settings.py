"""Reads the settings. A flag or argument wins, then a variable, pyproject.toml, the site file."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from forkguard._util import files, out_pattern
from forkguard.config import hook
from forkguard.config.documents import nearest, parse_error, read_file
from forkguard.config.values import READERS, boolean
from forkguard.errors import SettingError

SITE_FILE = "/etc/forkguard.toml"

# `forkguard env` lists here, as "mode=raise,watch=1", the variables that it filled from a file.
FROM_FILES = "FORKGUARD_FROM_FILES"
# The setting `out` before %u and %j were filled in. FORKGUARD_OUT has the directory itself.
OUT_PATTERN = "FORKGUARD_OUT_PATTERN"
PROLOG_JOB = "FORKGUARD_SLURM_JOB"  # the job for which the prolog began the run

# These delete files or run a command, so a stranger's repository must not set them.
_NOT_IN_PROJECTS = ("on_finding", "keep_days", "keep_size")
_MAX_PROJECT_FILE_SIZE = 64 << 20
# Matches tool.forkguard, however it is spelled, up to the next heading.
_OUR_SECTION = r"""(?mx) (?<![^\r\n]) (?:
        [ \t"'\[]* tool [ \t"']* (?:\.|=.*[{,])  # a heading, a dotted key or an inline table
      | [ \t]* \[ [ \t"']* tool [ \t"']* \] .* (?:\n(?!\[).*)*? \n  # a key under [tool]
    ) [ \t"']* forkguard(?![\w-]) (?s:.*?) (?=^[ \t]*\[|\Z)"""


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
    on_finding: hook.Hook | None = None
    keep_days: float = 0.0  # 0 is off
    keep_size: int = 0  # bytes; 0 is off
    out_pattern: str | None = None  # not a setting: `out` with its %u and %j


Complain = Callable[[SettingError], None]


def _refuse(error: SettingError) -> None:
    """The prolog or the module has already reported a fault of the site's, and ignored it."""
    is_guarded_by_site = PROLOG_JOB in os.environ or "FORKGUARD_SESSION" in os.environ
    if not (is_guarded_by_site and str(error).startswith(SITE_FILE)):
        raise error


class _Source(NamedTuple):
    values: Mapping[str, object]
    describe: Callable[[str], str]  # Names a setting as the user wrote it, for errors.
    directory: str = ""  # The base of relative paths.


def is_disabled() -> bool:
    try:
        return boolean(os.environ.get("FORKGUARD_DISABLE") or "0")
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


def _file_source(path: str, table: object, complain: Complain) -> _Source:
    if not isinstance(table, dict):
        raise SettingError(f"{path}: tool.forkguard must be a table")
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in READERS:
            keys = [name.replace("_", "-") for name in READERS]
            complain(SettingError(f"{path}: the key {key!r} is unknown: {nearest(key, keys)}"))
        elif name in _NOT_IN_PROJECTS and path != SITE_FILE:
            allowed = f"the flag, {variable(name)} or {SITE_FILE}"
            complain(SettingError(f"{path}: a project's file may not set {key}: use {allowed}"))
        else:
            values[name] = value
    return _Source(values, lambda name: f"{path}: {name.replace('_', '-')}", os.path.dirname(path))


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


def _project_source(complain: Complain) -> _Source | None:
    directory = files.current_directory()
    while True:
        path, data = os.path.join(directory, "pyproject.toml"), None
        with contextlib.suppress(OSError, SettingError):
            data = None if _could_be_planted(path) else read_file(path, _MAX_PROJECT_FILE_SIZE)
        table = _our_table(path, data or b"")
        if table is not None:
            return _file_source(path, table, complain)
        directory, child = os.path.split(directory)
        if not child:
            return None


def _site_source(complain: Complain) -> _Source | None:
    data = read_file(SITE_FILE)
    if not data:
        return None
    document = _parse_toml(SITE_FILE, _decode(data))
    return _file_source(SITE_FILE, _tool_table(document) or document, complain)


def variable(name: str) -> str:
    return f"FORKGUARD_{name.upper()}"


def _variables() -> dict[str, str]:
    return {name: value for name in READERS if (value := os.environ.get(variable(name)))}


def explicit_variables() -> dict[str, str]:
    """Return the settings in the environment, except those that came from a file."""
    repeated = os.environ.get(FROM_FILES, "").split(",")
    return {name: text for name, text in _variables().items() if f"{name}={text}" not in repeated}


def is_under_run() -> bool:
    """Whether `forkguard run` made this environment, and so put every setting in a variable."""
    return "FORKGUARD_LINEAGE" in os.environ and FROM_FILES not in os.environ


def _sources(given: _Source, is_command: bool, complain: Complain) -> Iterator[_Source]:
    yield given
    yield _Source({"on_finding": hook.inherited(), **explicit_variables()}, variable)
    # A guarded job has the files' settings in variables already, and may have no TOML reader.
    reads_files = not is_under_run() if is_command else "FORKGUARD_LINEAGE" not in os.environ

    def from_file(find: Callable[[Complain], _Source | None]) -> Iterator[_Source]:
        try:
            yield from filter(None, [find(complain)] if reads_files else [])
        except SettingError as error:
            complain(error)

    yield from from_file(_project_source)
    # A value that `forkguard env` exported from a file ranks below the current project's file.
    yield _Source(_variables(), variable)
    yield from from_file(_site_source)


def read(name: str, value: object, origin: str, directory: str = "") -> Any:
    """Check and convert one setting. Errors begin with `origin`."""
    try:
        return READERS[name](value, directory)
    except (ValueError, OSError, RecursionError) as error:
        raise SettingError(f"{origin}: {error}") from None


def _with_out(values: dict[str, Any]) -> dict[str, Any]:
    if "out" not in values:
        return values
    out = out_pattern.expand(values["out"])
    inherited = os.environ.get(OUT_PATTERN) if out == os.environ.get(variable("out")) else None
    return {**values, "out": out, "out_pattern": inherited or values["out"]}


def resolve(
    given: Mapping[str, object],
    *,
    as_flags: bool = False,
    default_mode: str = "log",
    complain: Complain = _refuse,
) -> Settings:
    """Complete the given settings, where None means "not given", and check all of them.

    If `complain` returns, the bad value or file is left out.
    """

    def describe(name: str) -> str:
        return f"--{name.replace('_', '-')}" if as_flags else name

    values: dict[str, Any] = {}
    for source in _sources(_Source(given, describe), as_flags, complain):
        if "out" in values:  # A site's limits must not delete from a directory that a user chose.
            values = {"keep_days": 0.0, "keep_size": 0, **values}
        for name, value in source.values.items():
            try:
                if value is not None and name not in values:
                    values[name] = read(name, value, source.describe(name), source.directory)
            except SettingError as error:
                complain(error)
    values.setdefault("mode", default_mode)
    if given.get("kill_on_stall") and not values.get("stall_after"):
        raise SettingError(f"{describe('kill_on_stall')} needs {describe('stall_after')} SECONDS")
    return Settings(**_with_out(values))
