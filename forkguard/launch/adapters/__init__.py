"""Gets our variables past a launcher, to the ranks on every host.

torchrun needs no adapter: it starts ranks on its own host only, with all of its environment.
"""

from __future__ import annotations

import os
from typing import Callable

from forkguard._util import ranks
from forkguard.launch.adapters import horovod, hydra, open_mpi, slurm
from forkguard.launch.adapters.common import Environment, Guard, Launch, programs_named
from forkguard.launch.command import Command

_Adapter = Callable[[Launch], "list[str]"]

# These run the rest of their words, and leave the environment as it is.
_PREFIXES = {"nice", "nohup", "numactl", "setsid", "stdbuf", "taskset", "time", "timeout"}


def _adapter_for(path: str) -> _Adapter | None:
    """`mpirun` and `mpiexec` may be anybody's, so those are known by where they lead."""
    directory, real_name = os.path.split(os.path.realpath(path))
    names = {os.path.basename(path), real_name}
    if "srun" in names:
        return slurm.arguments
    if "horovodrun" in names:
        return horovod.arguments
    if names & {"orterun", "prterun"}:
        return open_mpi.arguments
    if "mpiexec.hydra" in names:
        return hydra.arguments
    if real_name in ("mpirun", "mpiexec"):
        has_open_mpi, has_hydra = (
            os.path.exists(os.path.join(directory, name)) for name in ("ompi_info", "mpiexec.hydra")
        )
        if has_open_mpi != has_hydra:
            return open_mpi.arguments if has_open_mpi else hydra.arguments
    return None


def _find_launcher(command: Command) -> tuple[int, str, _Adapter] | None:
    """Return its position among the words, its path and its adapter."""
    for position, word in enumerate(command.words):
        for path in programs_named(word)[:1]:
            adapter = _adapter_for(path)
            if adapter:
                return position, path, adapter
            if os.path.basename(path) not in _PREFIXES:
                return None
    return None


def adapt(command: Command, users: Environment, guard: Guard) -> tuple[Command, Environment]:
    """Return the command and the environment that guard every rank it starts."""
    environment = guard(users)
    slurm.extend_variables(environment, guard)
    open_mpi.forget_outer_run(environment)
    found = _find_launcher(command)
    if not found:
        if not ranks.is_inside_launcher() and open_mpi.may_be_started_by(command):
            open_mpi.reach_daemons(environment, guard)
        return command, environment
    position, path, adapter = found
    before, arguments = command.words[: position + 1], command.words[position + 1 :]
    adapted = adapter(Launch(path, arguments, environment, guard)) if arguments else []
    return command._replace(words=before + adapted), environment
