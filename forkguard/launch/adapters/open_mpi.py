"""Over ssh, Open MPI forwards only what -x or mca_base_env_list names, and dies if given both."""

from __future__ import annotations

import os
import re

from forkguard.launch.adapters import open_mpi_parameters as parameters
from forkguard.launch.adapters.common import (
    Environment,
    Guard,
    Launch,
    contexts,
    extended_list,
    joined,
    options,
    programs_named,
    with_ours,
)
from forkguard.launch.command import Command, head_of

_LIST = "mca_base_env_list"
_SETTERS = ("mca", "gmca", "omca", "gomca")
_TUNERS = ("am", "tune")
_VALUE_COUNTS = {
    **dict.fromkeys((*_SETTERS, "prtemca", "pmixmca", "gpmixmca"), 2),
    **dict.fromkeys((*_TUNERS, "x", "H", "host", "app", "hostfile", "machinefile"), 1),
    **dict.fromkeys(("map-by", "rank-by", "bind-to", "launch-agent"), 1),
}

# Each parameter that names the daemon's command, with its variable and its default.
_DAEMONS = [
    ("orte_launch_agent", "OMPI_MCA_", "orted"),
    ("prte_launch_agent", "PRTE_MCA_", "prted"),
]
_OUR_SETTER = r"/usr/bin/env (\\\S+ )+"
_LAUNCHER_OR_SHELL_SCRIPT = rb"mpirun|mpiexec|[op]rterun|\.sh$|^#!.*\b(ba|da|k|z|t?c)?sh\b"
_WORDS_NAMING_SCRIPTS = 8
_NEEDS_NO_QUOTES = r"[\w@%+=:,./-]*"


def _extended(text: str, in_effect: dict[str, str], guard: Guard) -> str:
    return extended_list(text, in_effect.get(f"{_LIST}_delimiter", "")[:1] or ";", guard)


def forget_outer_run(environment: Environment) -> None:
    """Undo the reach_daemons() of a `forkguard run` around ours, which has other settings."""
    for parameter, prefix, daemon in _DAEMONS:
        if re.fullmatch(_OUR_SETTER + daemon, environment.get(prefix + parameter, "")):
            del environment[prefix + parameter]


def may_be_started_by(command: Command) -> bool:
    """Most commands start no mpirun, and are spared Open MPI's variables."""
    paths = [command.path, *command.words[1:_WORDS_NAMING_SCRIPTS]]
    heads = [head_of(path) for path in paths if os.path.isfile(path)]
    texts = [*map(os.fsencode, command.words), *(head for head in heads if b"\0" not in head)]
    return any(re.search(_LAUNCHER_OR_SHELL_SCRIPT, text) for text in texts)


def reach_daemons(environment: Environment, guard: Guard) -> None:
    """Serve an mpirun whose words we cannot see, and which may have either -x or a list.

    Its ranks inherit from its daemons, so those are started through env. Only ssh's shell removes
    the backslashes: a scheduler forwards the script's newer values, which must not be overwritten.
    """
    assignments = [f"{name}={environment[name]}" for name in guard({})]
    if not re.fullmatch(_NEEDS_NO_QUOTES, "".join(assignments)):
        return
    setter = " ".join(["/usr/bin/env", *(f"\\{assignment}" for assignment in assignments)])
    in_effect = parameters.in_effect(next(iter(programs_named("mpirun")), None), environment, {})
    for parameter, prefix, daemon in _DAEMONS:
        agent = environment.get(prefix + parameter) or in_effect.get(parameter) or daemon
        if agent == daemon:  # The user's own may enter a container, or be no plain command.
            environment[prefix + parameter] = f"{setter} {daemon}"


def _exports_missing_from(words: list[str], guard: Guard) -> list[str]:
    exported = {
        words[position + 1].partition("=")[0]
        for position, _ in options(words, _VALUE_COUNTS)
        if words[position] == "-x"
    }
    return [word for name in guard({}) if name not in exported for word in ("-x", name)]


def arguments(launch: Launch) -> list[str]:
    parts = contexts(launch.arguments)
    found = [
        (words, position + 1, name)
        for words in parts
        for position, name in options(words, _VALUE_COUNTS)
        if "=" not in words[position]
    ]
    if any(name == "app" for _, _, name in found):  # Its lines take no notice of our options.
        reach_daemons(launch.environment, launch.guard)
        return launch.arguments
    given = {words[at]: words[at + 1] for words, at, name in found if name in _SETTERS}
    tuning = [path for words, at, name in found if name in _TUNERS for path in words[at].split(",")]
    in_effect = parameters.in_effect(launch.path, launch.environment, given, tuning)

    for words, at, name in found:
        if name == "x":
            words[at] = with_ours(words[at], launch.guard)
        elif name in _SETTERS and words[at] == _LIST:
            words[at + 1] = _extended(words[at + 1], in_effect, launch.guard)
    if _LIST not in in_effect:
        return joined([_exports_missing_from(words, launch.guard) + words for words in parts])
    if _LIST not in given:
        extended = _extended(in_effect[_LIST], in_effect, launch.guard)
        launch.environment[f"OMPI_MCA_{_LIST}"] = extended
    return joined(parts)
