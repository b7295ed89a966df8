"""Parsing and editing of launchers' command lines, shared by the adapters."""

from __future__ import annotations

from typing import Callable, Dict, Iterable, Iterator, Mapping, NamedTuple

from forkguard.launch.command import which

Environment = Dict[str, str]
# Adds our variables to an environment. guard({}) returns only ours.
Guard = Callable[[Environment], Environment]


class Launch(NamedTuple):
    path: str  # of the launcher
    arguments: list[str]
    environment: Environment  # It has our variables already.
    guard: Guard


def with_shim(assignment: str, guard: Guard) -> str:
    """Add the shim to the user's NAME=value, if that sets LD_PRELOAD."""
    name, is_assignment, value = assignment.partition("=")
    is_preload = is_assignment and name == "LD_PRELOAD"
    return f"{name}={guard({name: value})[name]}" if is_preload else assignment


def extended_list(text: str, delimiter: str, guard: Guard, names: Iterable[str]) -> str:
    """Add these variables to a list whose items are NAME or NAME=value."""
    items = [with_shim(item, guard) for item in text.split(delimiter) if item]
    listed = {item.partition("=")[0] for item in items}
    return delimiter.join([*items, *(name for name in names if name not in listed)])


def split_contexts(arguments: list[str]) -> list[list[str]]:
    """Split an MPI command line at each ":", which separates the programs of one job."""
    parts: list[list[str]] = [[]]
    for word in arguments:
        if word == ":":
            parts.append([])
        else:
            parts[-1].append(word)
    return parts


def join_contexts(parts: list[list[str]]) -> list[str]:
    return [word for part in parts for word in (":", *part)][1:]


def find_options(words: list[str], value_counts: Mapping[str, int]) -> Iterator[tuple[int, str]]:
    """Yield the position and the name, without dashes, of each option before the program.

    Launchers keep gaining options. One that is not in `value_counts` is assumed to take the next
    word as its value, unless that word is a program.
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


def edit_value(words: list[str], position: int, edit: Callable[[str], str]) -> None:
    """Edit in place the value of the option `--name=value` or `--name value` at this position."""
    flag, equals, value = words[position].partition("=")
    if equals:
        words[position] = f"{flag}={edit(value)}"
    else:
        words[position + 1] = edit(words[position + 1])


def _is_value(word: str) -> bool:
    return not (word.startswith("-") or which(word) or which(f"./{word}"))
