"""horovodrun forwards everything, over gloo and MPI. Only --mpi-args can override that."""

from __future__ import annotations

import re
import shlex

from forkguard.launch.adapters.common import Launch, edit_value, find_options, with_shim

# A shell parses --mpi-args, so an assignment with quotes or a dollar sign is left as it is.
_PLAIN_ASSIGNMENT = r"((?:^|\s)-(?:x|genv|env)\s+)(\w+)(=|\s+(?!-))([\w@%+:,./-]+)(?=\s|$)"


def arguments(launch: Launch) -> list[str]:
    def extend(match: re.Match[str]) -> str:
        flag, name, separator, value = match.groups()
        if flag.strip() == "-x" and separator != "=":
            return match[0]
        extended = with_shim(f"{name}={value}", launch.guard).partition("=")[2]
        return f"{flag}{name}{separator}{shlex.quote(extended)}"

    words = list(launch.arguments)
    for position, name in find_options(launch.arguments, {"mpi-args": 1, "binding-args": 1}):
        if name == "mpi-args":
            edit_value(words, position, lambda text: re.sub(_PLAIN_ASSIGNMENT, extend, text))
    return words
