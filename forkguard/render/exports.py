"""The formats of `forkguard env`. A value that a format cannot express is an error."""

from __future__ import annotations

import json
import os
from typing import Callable, Mapping

from forkguard.errors import SettingError
from forkguard.render.shell import assignment


def _github(name: str, value: str) -> str:
    try:
        os.fsencode(value).decode("utf-8")
    except UnicodeError:
        raise ValueError("is not UTF-8") from None
    if "\r" in value:
        raise ValueError("holds a carriage return")
    if "\n" not in value:
        return f"{name}={value}"
    delimiter = "END"
    while delimiter in value:
        delimiter += "_"
    return f"{name}<<{delimiter}\n{value}\n{delimiter}"


def _slurm(name: str, value: str) -> str:
    if "\n" in value:  # Slurm takes the rest of the line as it is, with no quoting.
        raise ValueError("holds a newline")
    return f"export {name}={value}"


def _ray(name: str, value: str) -> str:
    if name == "LD_PRELOAD":  # Ray puts in the worker's own, which need not be this host's.
        return '"LD_PRELOAD": ' + json.dumps("${LD_PRELOAD}:" + value.rpartition(":")[2])
    if "$" in value:
        raise ValueError("holds a dollar sign")
    return f"{json.dumps(name)}: {json.dumps(value)}"


FORMATS: dict[str, Callable[[str, str], str]] = {
    "shell": assignment,
    "github": _github,
    "slurm": _slurm,
    "ray": _ray,
}


def render(variables: Mapping[str, str], format_name: str) -> bytes:
    lines = []
    for name, value in variables.items():
        try:
            lines.append(FORMATS[format_name](name, value))
        except ValueError as error:
            raise SettingError(
                f"the {format_name} format cannot set {name} to {value!r}, which {error}"
            ) from None
    lines = ['{"env_vars": {' + ", ".join(lines) + "}}"] if format_name == "ray" else lines
    return os.fsencode("".join(f"{line}\n" for line in lines))
