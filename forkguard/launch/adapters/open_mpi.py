"""Over ssh, Open MPI forwards only what -x or mca_base_env_list names, and fails if given both.

A third way is the launch agent: the command that starts the daemon on each host. We put `env` with
our variables in front of it, and the ranks inherit them from the daemon.
"""

from __future__ import annotations

import os
import re

from forkguard.launch.adapters import common
from forkguard.launch.adapters import open_mpi_parameters as parameters
from forkguard.launch.adapters.common import Environment, Guard, Launch
from forkguard.launch.command import Command, read_head, which

_ENV_LIST = "mca_base_env_list"
_MCA_OPTIONS = ("mca", "gmca", "omca", "gomca")
_TUNING_OPTIONS = ("am", "tune")
_VALUE_COUNTS = {
    **dict.fromkeys((*_MCA_OPTIONS, "prtemca", "pmixmca", "gpmixmca"), 2),
    **dict.fromkeys((*_TUNING_OPTIONS, "x", "H", "host", "app", "hostfile", "machinefile"), 1),
    **dict.fromkeys(("map-by", "rank-by", "bind-to", "launch-agent"), 1),
}

# The launch agent's parameter, its variable's prefix and its default: before and from Open MPI 5.
_DAEMONS = [
    ("orte_launch_agent", "OMPI_MCA_", "orted"),
    ("prte_launch_agent", "PRTE_MCA_", "prted"),
]
_OUR_AGENT_PREFIX = r"/usr/bin/env (\\[^ ]+ )+"
# On the remote host, this expands to the LD_PRELOAD of its login, with a colon after each entry.
# It has no spaces or double quotes: Open MPI splits an agent at spaces, and quotes it again.
_REMOTE_PRELOAD = "`printenv\tLD_PRELOAD|tr\t-s\t'[:space:]'\t:`"
_SHELLS_WITH_BACKTICKS = r"(.*/)?(ba|da|k|z|t?c)?sh"
# With one of these variables, Open MPI starts daemons through the scheduler, which forwards the
# whole environment. With one of these options, the daemons are running already.
_SCHEDULER_VARIABLES = {"SLURM_JOBID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE"}
_DVM_OPTIONS = {"hnp", "dvm", "dvm-uri"}
_REMOTE_SHELLS = ("plm_rsh_agent", "orte_rsh_agent", "plm_ssh_agent")
_LAUNCHER_OR_SHELL_SCRIPT = rb"mpirun|mpiexec|[op]rterun|\.sh$|^#!.*\b(ba|da|k|z|t?c)?sh\b"
_MAX_SCRIPT_POSITION = 8
_NEEDS_NO_QUOTES = r"[\w@%+=:,./-]*"


def remove_outer_agents(environment: Environment) -> None:
    """Remove the launch agents of an outer `forkguard run`: they carry its settings."""
    for parameter, prefix, daemon in _DAEMONS:
        if re.fullmatch(_OUR_AGENT_PREFIX + daemon, environment.get(prefix + parameter, "")):
            del environment[prefix + parameter]


def may_be_started_by(command: Command) -> bool:
    """Whether the command may start mpirun. If not, it gets none of Open MPI's variables."""
    paths = [command.path, *command.words[1:_MAX_SCRIPT_POSITION]]
    heads = map(read_head, paths)
    texts = [*map(os.fsencode, command.words), *(head for head in heads if b"\0" not in head)]
    return any(re.search(_LAUNCHER_OR_SHELL_SCRIPT, text) for text in texts)


def _set_agents(environment: Environment, ours: Environment, in_effect: dict[str, str]) -> bool:
    """Set launch agents that export `ours`. Return whether that was possible.

    The backslash before each name makes the assignment work only over ssh, whose shell removes it.
    A scheduler forwards a script's newer values, and the agent must not overwrite those.
    """
    if not re.fullmatch(_NEEDS_NO_QUOTES, "".join(ours.values())):
        return False
    if re.fullmatch(_SHELLS_WITH_BACKTICKS, environment.get("SHELL", "sh")):
        ours = {**ours, "LD_PRELOAD": _REMOTE_PRELOAD + ours["LD_PRELOAD"]}
    env_command = " ".join(["/usr/bin/env", *(f"\\{name}={value}" for name, value in ours.items())])
    # Leave the user's own agent alone: it may enter a container, or not be a plain command.
    agents = {
        prefix + parameter: f"{env_command} {daemon}"
        for parameter, prefix, daemon in _DAEMONS
        if (in_effect.get(parameter) or daemon) == daemon
    }
    environment.update(agents)
    return len(agents) == len(_DAEMONS)


def forward_by_agent(environment: Environment, guard: Guard) -> None:
    """For an mpirun whose arguments we cannot see, so that neither -x nor the list is safe."""
    in_effect = parameters.in_effect(which("mpirun"), environment, {})
    _set_agents(environment, guard({}), in_effect)


def _preload_by_agent(launch: Launch, names: set[str], in_effect: dict[str, str]) -> bool:
    """Prefer the agent for LD_PRELOAD: -x would replace the remote hosts' value with ours."""
    remote_shells = [in_effect.get(name, "ssh") for name in _REMOTE_SHELLS]
    return (
        not _SCHEDULER_VARIABLES & launch.environment.keys()
        and not names & {*_DVM_OPTIONS, "launch-agent"}
        and all(re.match(r"(\S*/)?ssh\b", shell) for shell in remote_shells)
        and _set_agents(
            launch.environment, {"LD_PRELOAD": launch.guard({})["LD_PRELOAD"]}, in_effect
        )
    )


def _exports_missing_from(words: list[str], ours: list[str]) -> list[str]:
    exported = {
        words[position + 1].partition("=")[0]
        for position, _ in common.find_options(words, _VALUE_COUNTS)
        if words[position] == "-x"
    }
    return [word for name in ours if name not in exported for word in ("-x", name)]


def arguments(launch: Launch) -> list[str]:
    parts = common.split_contexts(launch.arguments)
    found = [
        (words, position + 1, name)
        for words in parts
        for position, name in common.find_options(words, _VALUE_COUNTS)
        if "=" not in words[position]
    ]
    if any(name == "app" for _, _, name in found):  # An app file ignores our options.
        forward_by_agent(launch.environment, launch.guard)
        return launch.arguments
    given = {words[at]: words[at + 1] for words, at, name in found if name.endswith("mca")}
    tuning = [
        path
        for words, at, name in found
        if name in _TUNING_OPTIONS
        for path in words[at].split(",")
    ]
    in_effect = parameters.in_effect(launch.path, launch.environment, given, tuning)
    ours = list(launch.guard({}))
    names = {name for words in parts for _, name in common.find_options(words, _VALUE_COUNTS)}
    if _preload_by_agent(launch, names, in_effect):
        ours.remove("LD_PRELOAD")

    def extended(text: str) -> str:
        delimiter = in_effect.get(f"{_ENV_LIST}_delimiter", "")[:1] or ";"
        return common.extended_list(text, delimiter, launch.guard, ours)

    for words, at, name in found:
        if name == "x":
            words[at] = common.with_shim(words[at], launch.guard)
        elif name in _MCA_OPTIONS and words[at] == _ENV_LIST:
            words[at + 1] = extended(words[at + 1])
    if _ENV_LIST not in in_effect:
        return common.join_contexts([_exports_missing_from(words, ours) + words for words in parts])
    if _ENV_LIST not in given:
        launch.environment[f"OMPI_MCA_{_ENV_LIST}"] = extended(in_effect[_ENV_LIST])
    return common.join_contexts(parts)
