"""What the adapters share."""

from __future__ import annotations

import os
from typing import Callable, Dict, Iterable, Iterator, Mapping, NamedTuple

Environment = Dict[str, str]
Guard = Callable[[Environment], Environment]  # Given nothing, it returns our variables alone.


class Launch(NamedTuple):
    path: str  # of the launcher
    arguments: list[str]
    environment: Environment  # guarded
    guard: Guard


def programs_named(word: str) -> list[str]:
    paths = [word] if "/" in word else [os.path.join(d, word) for d in os.get_exec_path()]
    return [path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)]


def with_ours(assignment: str, guard: Guard) -> str:
    """Add the shim to the user's NAME=value, if that sets LD_PRELOAD."""
    name, is_assignment, value = assignment.partition("=")
    is_preload = is_assignment and name == "LD_PRELOAD"
    return f"{name}={guard({name: value})[name]}" if is_preload else assignment


def extended_list(text: str, delimiter: str, guard: Guard, names: Iterable[str]) -> str:
    """Add these variables to a list whose items are NAME or NAME=value."""
    items = [with_ours(item, guard) for item in text.split(delimiter) if item]
    listed = {item.partition("=")[0] for item in items}
    return delimiter.join([*items, *(name for name in names if name not in listed)])


def contexts(arguments: list[str]) -> list[list[str]]:
    """Split an MPI command line that starts several programs."""
    parts: list[list[str]] = [[]]
    for word in arguments:
        if word == ":":
            parts.append([])
        else:
            parts[-1].append(word)
    return parts


def joined(parts: list[list[str]]) -> list[str]:
    return [word for part in parts for word in (":", *part)][1:]


def options(words: list[str], value_counts: Mapping[str, int]) -> Iterator[tuple[int, str]]:
    """Yield the position and the dashless name of each option that comes before the program.

    Every release has new options. One that is not listed takes the next word for its value,
    unless that word is a program.
    """
    position = 0
    while position < len(words) and words[position].startswith("-") and words[position] != "--":
        name, has_value, _ = words[position].lstrip("-").partition("=")
        following = words[position + 1 :]
        if has_value:
            count = 0
        elif name in value_counts:
            count = value_counts[name]
        else:
            count = int(bool(following) and _is_value(following[0]))
        if count > len(following):
            return  # The launcher will say what is missing.
        yield position, name
        position += 1 + count


def _is_value(word: str) -> bool:
    return not (word.startswith("-") or programs_named(word) or programs_named(f"./{word}"))
