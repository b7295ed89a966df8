"""srun forwards everything, unless --export or a variable says NONE or gives a list."""

from __future__ import annotations

from forkguard.launch.adapters.common import (
    Environment,
    Guard,
    Launch,
    contexts,
    extended_list,
    joined,
    options,
    with_ours,
)

_EXPORT_VARIABLES = ("SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV")

# Those whose value may well be a program's name.
_VALUE_COUNTS = dict.fromkeys(
    [
        "export",
        "A",
        "account",
        "C",
        "constraint",
        "J",
        "job-name",
        "M",
        "clusters",
        "m",
        "distribution",
        "p",
        "partition",
        "q",
        "qos",
        "w",
        "nodelist",
        "x",
        "exclude",
        "comment",
        "reservation",
        "prolog",
        "epilog",
        "task-prolog",
        "task-epilog",
    ],
    1,
)


def _export(text: str, environment: Environment, guard: Guard) -> str:
    items = text.split(",")
    keywords = {item.upper() for item in items}
    if keywords & {"NONE", "NIL"}:
        # The user's own LD_PRELOAD stays behind, as they asked.
        return ",".join(
            name if environment[name] == value or "," in value else f"{name}={value}"
            for name, value in guard({}).items()
        )
    if "ALL" in keywords:
        return ",".join(with_ours(item, guard) for item in items)
    return extended_list(text, ",", guard, guard({}))


def extend_variables(environment: Environment, guard: Guard) -> None:
    """sbatch --export leaves one of these to every srun in its script."""
    for name in _EXPORT_VARIABLES:
        if environment.get(name):
            environment[name] = _export(environment[name], environment, guard)


def _adapt_context(context: list[str], launch: Launch) -> list[str]:
    words = list(context)
    for position, name in options(context, _VALUE_COUNTS):
        if name == "export":
            flag, equals, text = words[position].partition("=")
            if equals:
                words[position] = f"{flag}={_export(text, launch.environment, launch.guard)}"
            else:
                words[position + 1] = _export(words[position + 1], launch.environment, launch.guard)
    return words


def arguments(launch: Launch) -> list[str]:
    return joined([_adapt_context(context, launch) for context in contexts(launch.arguments)])
