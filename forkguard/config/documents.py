"""Reads and writes the small files that users keep: settings, profiles and baselines."""

from __future__ import annotations

import os
from typing import Any, Collection, Mapping

from forkguard._util import files
from forkguard.errors import SettingError

_MAX_FILE_SIZE = 1 << 20
_TYPE_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list"}


def nearest(word: str, choices: Collection[str]) -> str:
    """Return a hint to append to an error about a word that is not among the choices."""
    from difflib import get_close_matches

    close = get_close_matches(word.lower()[:200], choices, n=1)
    hint = f"did you mean {close[0]}? " if close else ""
    return f"{hint}Choose from {', '.join(choices)}"


def read_file(path: str, max_size: int = _MAX_FILE_SIZE) -> bytes | None:
    """Return None if there is no regular file. Reading a pipe or a device could block the job."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            data = file.read(max_size + 1)
    except OSError as error:
        raise SettingError(f"{path}: {error.strerror}") from None
    if len(data) > max_size:
        raise SettingError(f"{path}: larger than {max_size >> 20} MiB")
    return data


def parse_error(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def read_json(path: str, kind: str, newest_format: int, max_size: int = _MAX_FILE_SIZE) -> Any:
    """Return the object in a file that says `"forkguard": kind`."""
    import json

    data = read_file(path, max_size)
    if data is None:
        cause = "it is no file" if os.path.exists(path) else "there is no such file"
        raise SettingError(f"{path}: cannot read the {kind}: {cause}")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{path}: the {kind} is not valid JSON: {parse_error(error)}") from None
    if not isinstance(document, dict) or document.get("forkguard", kind) != kind:
        raise SettingError(
            f'{path}: this is no {kind}, which is an object with "forkguard": "{kind}"'
        )
    version = document.get("format")
    if isinstance(version, int) and version > newest_format:
        raise SettingError(f"{path}: it has format {version}, which needs a newer forkguard")
    return document


def check_keys(
    place: str, table: object, types: Mapping[str, type], required: Collection[str]
) -> dict[str, Any]:
    """Check keys and types, and return the table without its nulls. Errors begin with `place`."""
    if not isinstance(table, dict):
        raise SettingError(f"{place}: {table!r:.40} is no object")
    for key, value in table.items():
        if key not in types:
            raise SettingError(f"{place}: the key {key!r:.80} is unknown: {nearest(key, types)}")
        if value is not None and type(value) is not types[key]:
            raise SettingError(f"{place}: {key}: {value!r:.40} is not {_TYPE_NAMES[types[key]]}")
    for key in required:
        if table.get(key) is None:
            raise SettingError(f"{place}: the key {key!r} is missing")
    return {key: value for key, value in table.items() if value is not None}


def write_json(path: str, document: Mapping[str, object]) -> None:
    import json

    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise SettingError(f"{path}: cannot write there: it is no file")
    try:
        mode = os.stat(target).st_mode & 0o777 if os.path.exists(target) else None
        files.replace(target, f"{json.dumps(document, indent=2)}\n".encode(), mode, fsync=True)
    except OSError as error:
        raise SettingError(f"{path}: cannot write there: {error.strerror}") from None
