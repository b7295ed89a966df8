"""Makes a launcher forward our variables to the ranks on every host.

An adapter is a module here with a function `arguments(launch)`, which returns the launcher's new
arguments and may change `launch.environment`. The launcher's row in _util/launchers.py names it.
A launcher that always forwards its whole environment, such as torchrun, needs none.
"""

from __future__ import annotations

import os
from importlib import import_module

from forkguard._util import ranks
from forkguard._util.launchers import LAUNCHERS
from forkguard.launch.adapters import open_mpi, slurm
from forkguard.launch.adapters.common import Environment, Guard, Launch
from forkguard.launch.command import Command, which

# These run the rest of the command line, and leave the environment as it is.
_WRAPPERS = {"nice", "nohup", "numactl", "setsid", "stdbuf", "taskset", "time", "timeout"}


def _adapter_name(path: str) -> str | None:
    directory, real_name = os.path.split(os.path.realpath(path))
    for name in (os.path.basename(path), real_name):
        rows = [row for row in LAUNCHERS if name in row.programs + row.scripts]
        if len(rows) > 1 and name == real_name:  # Every MPI has an mpirun.
            rows = [row for row in rows if os.path.isfile(f"{directory}/{row.installed_with}")]
        if len(rows) == 1:
            return rows[0].adapter
    return None


def _find_launcher(command: Command) -> tuple[int, str, str] | None:
    """Return the launcher's position in the command line, its path and its adapter's name."""
    for position, path in enumerate(map(which, command.words)):
        if path and (adapter := _adapter_name(path)):
            return position, path, adapter
        if path and os.path.basename(path) not in _WRAPPERS:
            break
    return None


def adapt(command: Command, original: Environment, guard: Guard) -> tuple[Command, Environment]:
    """Return the command and the environment that guard every rank it starts."""
    environment = guard(original)
    slurm.extend_export_variables(environment, guard)
    open_mpi.remove_outer_agents(environment)
    found = _find_launcher(command)
    if not found:
        if not ranks.is_inside_launcher() and open_mpi.may_be_started_by(command):
            open_mpi.forward_by_agent(environment, guard)
        return command, environment
    position, path, name = found
    adapter = import_module(f"{__name__}.{name}")
    before, arguments = command.words[: position + 1], command.words[position + 1 :]
    adapted = adapter.arguments(Launch(path, arguments, environment, guard)) if arguments else []
    return command._replace(words=before + adapted), environment
