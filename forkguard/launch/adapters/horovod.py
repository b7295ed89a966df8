"""horovodrun forwards everything, over gloo and MPI. Only --mpi-args can then overrule it."""

from __future__ import annotations

import re
import shlex

from forkguard.launch.adapters.common import Launch, options, with_ours

# A shell reads these, so one with quotes or a dollar sign is left as it is.
_PLAIN_ASSIGNMENT = r"((?:^|\s)-(?:x|genv|env)\s+)(\w+)(=|\s+(?!-))([\w@%+:,./-]+)(?=\s|$)"


def arguments(launch: Launch) -> list[str]:
    def extend(match: re.Match[str]) -> str:
        flag, name, separator, value = match.groups()
        if flag.strip() == "-x" and separator != "=":
            return match[0]
        extended = with_ours(f"{name}={value}", launch.guard).partition("=")[2]
        return f"{flag}{name}{separator}{shlex.quote(extended)}"

    words = list(launch.arguments)
    for position, name in options(launch.arguments, {"mpi-args": 1, "binding-args": 1}):
        if name == "mpi-args":
            flag, equals, text = words[position].partition("=")
            if equals:
                words[position] = f"{flag}={re.sub(_PLAIN_ASSIGNMENT, extend, text)}"
            else:
                words[position + 1] = re.sub(_PLAIN_ASSIGNMENT, extend, words[position + 1])
    return words
