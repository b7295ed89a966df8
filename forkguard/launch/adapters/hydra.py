"""MPICH's mpiexec forwards everything, unless it is told not to or is given other values."""

from __future__ import annotations

from forkguard.launch.adapters import common
from forkguard.launch.adapters.common import Launch

_SETTERS = ("genv", "env")
_LISTS = ("genvlist", "envlist")
_FILTERS = ("genvnone", "envnone", *_LISTS)
_VALUE_COUNTS = {
    **dict.fromkeys((*_LISTS, "launcher", "launcher-exec", "bootstrap", "bootstrap-exec"), 1),
    **dict.fromkeys(("host", "hosts", "map-by", "bind-to", "rmk", "demux"), 1),
    **dict.fromkeys(("genvnone", "envnone"), 0),
    **dict.fromkeys(_SETTERS, 2),
}


def arguments(launch: Launch) -> list[str]:
    parts = common.split_contexts(launch.arguments)
    is_filtered = launch.environment.get("HYDRA_ENV", "all") != "all"
    listed: set[str] = set()
    set_globally: set[str] = set()
    for words in parts:
        for position, name in common.find_options(words, _VALUE_COUNTS):
            is_filtered |= name in _FILTERS
            if "=" in words[position]:
                listed.update(words[position].partition("=")[2].split(","))
            elif name in _LISTS:
                listed.update(words[position + 1].split(","))
            elif name in _SETTERS:
                if "=" in words[position + 1]:  # Split NAME=value: _VALUE_COUNTS expects two.
                    words[position + 1 : position + 2] = words[position + 1].split("=", 1)
                variable, value = words[position + 1 : position + 3]
                assignment = common.with_shim(f"{variable}={value}", launch.guard)
                words[position + 2] = assignment.partition("=")[2]
                set_globally.update([variable] if name == "genv" else [])

    added = []
    for variable, our_value in launch.guard({}).items() if is_filtered else ():
        if variable not in set_globally:
            value = launch.environment[variable] if variable in listed else our_value
            added += ["-genv", variable, value]
    return added + common.join_contexts(parts)
