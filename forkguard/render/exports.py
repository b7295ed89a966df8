"""The formats of `forkguard env`. A value that a format cannot express is an error."""

from __future__ import annotations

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


FORMATS: dict[str, Callable[[str, str], str]] = {
    "shell": assignment,
    "github": _github,
    "slurm": _slurm,
}


def render(variables: Mapping[str, str], format_name: str) -> bytes:
    lines = []
    for name, value in variables.items():
        try:
            lines.append(FORMATS[format_name](name, value) + "\n")
        except ValueError as error:
            raise SettingError(
                f"the {format_name} format cannot set {name} to {value!r}, which {error}"
            ) from None
    return os.fsencode("".join(lines))
