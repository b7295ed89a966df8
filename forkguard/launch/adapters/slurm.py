"""srun forwards everything, unless --export or a variable says NONE or gives a list."""

from __future__ import annotations

from forkguard.launch.adapters import common
from forkguard.launch.adapters.common import Environment, Guard, Launch

_EXPORT_VARIABLES = ("SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV")

# The options whose value could be mistaken for a program's name.
_OPTIONS_WITH_VALUE = """
    export A account C constraint J job-name M clusters m distribution p partition q qos w nodelist
    x exclude comment reservation prolog epilog task-prolog task-epilog
"""
_VALUE_COUNTS = dict.fromkeys(_OPTIONS_WITH_VALUE.split(), 1)


def _extend_export(text: str, environment: Environment, guard: Guard) -> str:
    items = text.split(",")
    keywords = {item.upper() for item in items}
    if keywords & {"NONE", "NIL"}:
        # Export only our variables. The user asked not to export their own LD_PRELOAD.
        return ",".join(
            name if environment[name] == value or "," in value else f"{name}={value}"
            for name, value in guard({}).items()
        )
    if "ALL" in keywords:
        return ",".join(common.with_shim(item, guard) for item in items)
    return common.extended_list(text, ",", guard, guard({}))


def extend_export_variables(environment: Environment, guard: Guard) -> None:
    """`sbatch --export` sets one of these variables, which every srun in its script obeys."""
    for name in _EXPORT_VARIABLES:
        if environment.get(name):
            environment[name] = _extend_export(environment[name], environment, guard)


def arguments(launch: Launch) -> list[str]:
    def extend(text: str) -> str:
        return _extend_export(text, launch.environment, launch.guard)

    parts = common.split_contexts(launch.arguments)
    for words in parts:
        for position, name in common.find_options(words, _VALUE_COUNTS):
            if name == "export":
                common.edit_value(words, position, extend)
    return common.join_contexts(parts)
