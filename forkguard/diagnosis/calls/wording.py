"""Describes calls, groups and divergences, in the terms of the job's own library."""

from __future__ import annotations

import re

from forkguard._util.text import ranks_phrase, short_path
from forkguard.diagnosis.calls.divergence import Divergence
from forkguard.diagnosis.calls.groups import Groups
from forkguard.records.calls import Call
from forkguard.records.sites import Frame

# mpi4py implements these as sends, receives and a broadcast, on a private communicator.
_PICKLED = re.compile(r"\.(allreduce|reduce|scan|exscan)\(")
_MOST_SIDES = 3


def shown(call: Call) -> Call:
    """Return the call as the job's source has it, rather than mpi4py's internal one."""
    pickled = _PICKLED.search(call.source or "") if call.name.startswith("MPI_") else None
    return Call(pickled[1], where=call.where, source=call.source) if pickled else call


def library_of(call: Call | None, groups: Groups) -> str:
    """Return "mpi", "nccl", or a framework. Empty if it is not known."""
    if call and call.name.startswith("MPI_"):
        return "mpi"
    logs = list(groups.logs.values())
    names = (each.name for log in logs[:8] for each in log.calls)
    prefixes = {name[:4] for name in names}
    native = "nccl" if "nccl" in prefixes else "mpi" if "MPI_" in prefixes else ""
    return next((log.framework for log in logs if log.framework), native)


def group_noun(library: str) -> str:
    return "communicator" if library in ("mpi", "nccl") else "group"


def at(where: Frame | None) -> str:
    return f" at {short_path(where.file)}:{where.line}" if where else ""


def group_name(call: Call, groups: Groups) -> str:
    member, library = groups.described(call.group), library_of(call, groups)
    handles = {"MPI_File": "file", "MPI_Win_": "window"}
    is_making = re.search("_open|_allocate|_create", call.name)
    noun = (not is_making and handles.get(call.name[:8])) or group_noun(library)
    if member and member.name:
        names = {"default_pg": "the default group", "MPI_COMM_WORLD": member.name}
        return names.get(member.name, f"the {noun} {member.name}")
    return f"the {noun} made{at(member.made_at)}" if member and member.made_at else f"its {noun}"


def arguments(call: Call, groups: Groups | None = None, aspect: str = "") -> str:
    """Return what follows the name. With an aspect, only what tells the sides apart."""
    peer = groups.peer(call) if groups else None
    peer = call.peer if peer is None else peer
    if call.kind in ("send", "receive"):
        way = "to" if call.kind == "send" else "from"
        tag = "" if call.tag is None else f" with tag {call.tag}"
        return f" {way} {'any rank' if peer is None else f'rank {peer}'}{tag}"
    if call.kind == "lock":
        return "" if peer is None else f" on rank {peer}"
    has_size = call.type and aspect not in ("operation", "root", "line")
    has_root = peer is not None and aspect in ("", "root")
    return (f" of {call.count} {call.type}" if has_size else "") + (f" with root {peer}" * has_root)


def describe(call: Call, groups: Groups, aspect: str = "operation", ranks: int = 1) -> str:
    """The call may stand for several ranks, of which each has its own peer."""
    call = shown(call._replace(kind="message") if call.is_message and ranks > 1 else call)
    label = f" ({call.label})" if call.label else ""
    is_from_cpp = call.is_numbered and not call.where and library_of(call, groups) == "torch"
    origin = " from torch's own code" if is_from_cpp else at(call.where)
    return f"{call.name}{arguments(call, groups, aspect)}{label}{origin}"


def on_subgroup(call: Call, groups: Groups) -> str:
    member = groups.described(call.group)
    is_part = member and member.size < len(groups.world) and (member.name or member.made_at)
    return f", on {group_name(call, groups)}" if is_part and shown(call) == call else ""


def of_divergence(found: Divergence, groups: Groups) -> list[str]:
    """Return a heading, and a line for each side: the smallest first."""
    call = found.sides[0].call
    group = f" of {group_name(call, groups)}" if groups.described(call.group) else ""
    sides = [*found.sides[1:][::-1][: _MOST_SIDES - 1], found.sides[0]]
    return [
        f"The calls first differ at collective {found.number:,}{group}:",
        *(f"{ranks_phrase(s.ranks)}: {describe(s.call, groups, found.aspect)}" for s in sides),
    ]
