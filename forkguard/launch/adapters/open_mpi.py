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
_OUR_SETTER = r"/usr/bin/env (\\[^ ]+ )+"
# On the other host, this gives the entries that its login preloads, each with a colon after it.
# Open MPI splits an agent at spaces, and quotes it again in double quotes, so it has neither.
_PRELOAD_OF_LOGIN = "`printenv\tLD_PRELOAD|tr\t-s\t'[:space:]'\t:`"
_SHELLS_WITH_BACKTICKS = r"(.*/)?(ba|da|k|z|t?c)?sh"
# A scheduler forwards the whole environment anyway. Daemons that run already take no agent.
_SCHEDULERS = {"SLURM_JOBID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE"}
_RUNNING_DAEMONS = {"hnp", "dvm", "dvm-uri"}
_REMOTE_SHELLS = ("plm_rsh_agent", "orte_rsh_agent", "plm_ssh_agent")
_LAUNCHER_OR_SHELL_SCRIPT = rb"mpirun|mpiexec|[op]rterun|\.sh$|^#!.*\b(ba|da|k|z|t?c)?sh\b"
_WORDS_NAMING_SCRIPTS = 8
_NEEDS_NO_QUOTES = r"[\w@%+=:,./-]*"


def forget_outer_run(environment: Environment) -> None:
    """Undo the agents of a `forkguard run` around ours, which has other settings."""
    for parameter, prefix, daemon in _DAEMONS:
        if re.fullmatch(_OUR_SETTER + daemon, environment.get(prefix + parameter, "")):
            del environment[prefix + parameter]


def may_be_started_by(command: Command) -> bool:
    """Most commands start no mpirun, and are spared Open MPI's variables."""
    paths = [command.path, *command.words[1:_WORDS_NAMING_SCRIPTS]]
    heads = [head_of(path) for path in paths if os.path.isfile(path)]
    texts = [*map(os.fsencode, command.words), *(head for head in heads if b"\0" not in head)]
    return any(re.search(_LAUNCHER_OR_SHELL_SCRIPT, text) for text in texts)


def _set_agents(environment: Environment, ours: Environment, in_effect: dict[str, str]) -> bool:
    """Start the daemons, from which ranks inherit, through env. Return whether that can be done.

    Only ssh's shell removes the backslashes: a scheduler forwards a script's newer values, which
    must not be overwritten.
    """
    if not re.fullmatch(_NEEDS_NO_QUOTES, "".join(ours.values())):
        return False
    if re.fullmatch(_SHELLS_WITH_BACKTICKS, environment.get("SHELL", "sh")):
        ours = {**ours, "LD_PRELOAD": _PRELOAD_OF_LOGIN + ours["LD_PRELOAD"]}
    setter = " ".join(["/usr/bin/env", *(f"\\{name}={value}" for name, value in ours.items())])
    # The user's own agent may enter a container, or be no plain command.
    agents = {
        prefix + parameter: f"{setter} {daemon}"
        for parameter, prefix, daemon in _DAEMONS
        if (in_effect.get(parameter) or daemon) == daemon
    }
    environment.update(agents)
    return len(agents) == len(_DAEMONS)


def reach_daemons(environment: Environment, guard: Guard) -> None:
    """Serve an mpirun whose words we cannot see, and which may have either -x or a list."""
    in_effect = parameters.in_effect(next(iter(programs_named("mpirun")), None), environment, {})
    _set_agents(environment, guard({}), in_effect)


def _preload_by_agent(launch: Launch, names: set[str], in_effect: dict[str, str]) -> bool:
    """Over ssh, -x would put this host's LD_PRELOAD in place of the other hosts' own."""
    remote_shells = [in_effect.get(name, "ssh") for name in _REMOTE_SHELLS]
    return (
        not _SCHEDULERS & launch.environment.keys()
        and not names & {*_RUNNING_DAEMONS, "launch-agent"}
        and all(re.match(r"(\S*/)?ssh\b", shell) for shell in remote_shells)
        and _set_agents(
            launch.environment, {"LD_PRELOAD": launch.guard({})["LD_PRELOAD"]}, in_effect
        )
    )


def _exports_missing_from(words: list[str], ours: list[str]) -> list[str]:
    exported = {
        words[position + 1].partition("=")[0]
        for position, _ in options(words, _VALUE_COUNTS)
        if words[position] == "-x"
    }
    return [word for name in ours if name not in exported for word in ("-x", name)]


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
    given = {words[at]: words[at + 1] for words, at, name in found if name.endswith("mca")}
    tuning = [path for words, at, name in found if name in _TUNERS for path in words[at].split(",")]
    in_effect = parameters.in_effect(launch.path, launch.environment, given, tuning)
    ours = list(launch.guard({}))
    names = {name for words in parts for _, name in options(words, _VALUE_COUNTS)}
    if _preload_by_agent(launch, names, in_effect):
        ours.remove("LD_PRELOAD")

    def extended(text: str) -> str:
        delimiter = in_effect.get(f"{_LIST}_delimiter", "")[:1] or ";"
        return extended_list(text, delimiter, launch.guard, ours)

    for words, at, name in found:
        if name == "x":
            words[at] = with_ours(words[at], launch.guard)
        elif name in _SETTERS and words[at] == _LIST:
            words[at + 1] = extended(words[at + 1])
    if _LIST not in in_effect:
        return joined([_exports_missing_from(words, ours) + words for words in parts])
    if _LIST not in given:
        launch.environment[f"OMPI_MCA_{_LIST}"] = extended(in_effect[_LIST])
    return joined(parts)
