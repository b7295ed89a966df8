"""Finds the ranks that the others are waiting for, in time linear in the number of ranks."""

from __future__ import annotations

import re
from typing import Hashable, Iterator, NamedTuple

from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.stalls.episodes import Episode
from forkguard.records.dumps import Call, Dump, Membership

# mpi4py implements these as sends, receives and a broadcast, on a private communicator.
_PICKLED = re.compile(r"\.(allreduce|reduce|scan|exscan)\(")
_UNKNOWN_GROUP = 2  # as in csrc/stalls/groups.h
_HOROVOD_LINE = re.compile(r"^(\d{1,7})!?: \[([^,\]\n]*)", re.M)


class RanksInCall(NamedTuple):
    call: Call
    ranks: tuple[int, ...]


class Blame(NamedTuple):
    waiting: tuple[RanksInCall, ...]  # the largest first
    missing: tuple[int, ...]  # waited for, and in no call
    mismatched: tuple[RanksInCall, ...]  # waited for, and in another call
    knows_members: bool = True  # of every group that ranks wait in


def shown(call: Call) -> Call:
    """Return the call as the job's source has it, rather than mpi4py's internal one."""
    pickled = _PICKLED.search(call.source or "") if call.name.startswith("MPI_") else None
    return Call(pickled[1], where=call.where, source=call.source) if pickled else call


def _call_key(call: Call) -> Hashable:
    if call.kind in ("start", "shutdown"):
        return call.kind, call.name == "new_group"
    if call.kind == "message":
        return call.name, call.group, call.where
    return call.name, call.group, call.number, call.label


def _group_by_call(calls: dict[int, Call]) -> list[RanksInCall]:
    entries = []
    for members in group_by(sorted(calls), lambda rank: _call_key(shown(calls[rank]))).values():
        call = shown(calls[members[0]])
        call = call._replace(peer=None) if members[1:] else call
        entries.append(RanksInCall(call, tuple(members)))
    return sorted(entries, key=lambda entry: -len(entry.ranks))


class _Groups:
    def __init__(self, records: Episode) -> None:
        self._world = frozenset(range(records.world_size))
        self._members: dict[int, dict[int, Membership]] = {}
        self._world_rank: dict[tuple[int, int], int] = {}
        for rank, dump in records.dumps.items():
            for group, membership in dump.groups:
                self._members.setdefault(group, {})[rank] = membership
                self._world_rank[group, membership.rank] = rank
        # These ranks have listed no groups, so they may be members of any.
        self._unlisted = self._world - {rank for rank, dump in records.dumps.items() if dump.groups}

    def members(self, group: int | None) -> frozenset[int]:
        known = self._members.get(group or 0)
        if not known:
            return self._world
        size = next(iter(known.values())).size
        if size >= len(self._world):
            return self._world
        return frozenset(known) | (self._unlisted if len(known) < size else frozenset())

    def is_complete(self, group: int | None) -> bool:
        known = self._members.get(group or 0, {})
        size = min(len(self._world), next((member.size for member in known.values()), 0))
        return group != _UNKNOWN_GROUP and len(self.members(group)) >= size

    def have_passed(self, call: Call) -> set[int]:
        """Return the ranks that entered this call. A broadcast's root can leave it early."""
        members = self._members.get(call.group or 0, {}) if call.number else {}
        return {rank for rank, member in members.items() if member.calls >= (call.number or 0)}

    def peer(self, call: Call) -> int | None:
        if call.peer is None or call.group is None:
            return None
        return self._world_rank.get((call.group, call.peer))


def _awaited(calls: dict[int, Call], groups: _Groups) -> set[int]:
    awaited: set[int] = set()
    without_peer: dict[tuple[int | None, int | None], Call] = {}
    for call in calls.values():
        peer = groups.peer(call)
        if peer is None:
            without_peer[call.group, call.number] = call
        else:
            awaited.add(peer)
    for call in without_peer.values():
        members = groups.members(call.group)
        behind = members - groups.have_passed(call)
        awaited |= behind or members
    return awaited


def _horovod_missing(dumps: dict[int, Dump]) -> dict[int, str]:
    """Return the ranks that Horovod reports missing, each with a tensor that it has not sent."""
    texts = (dump.horovod_missing or "" for dump in dumps.values())
    return {int(rank): name for text in texts for rank, name in _HOROVOD_LINE.findall(text)}


def _calls(records: Episode) -> Iterator[tuple[int, Call]]:
    missing = _horovod_missing(records.dumps)
    are_all_missing = len(missing) >= records.world_size
    for rank, dump in records.dumps.items():
        if dump.waiting:
            yield rank, dump.waiting
        elif missing and (rank not in missing or are_all_missing):
            # The rank waits inside a TensorFlow graph, where no hook is called.
            others = (name for other, name in missing.items() if other != rank)
            main = dump.main
            where, source = (main.where, main.source) if main else (None, None)
            yield rank, Call("a graph", label=next(others, None), where=where, source=source)


def _mismatched(entries: list[RanksInCall]) -> list[RanksInCall]:
    """Every rank is waiting, so return those that are in the wrong call."""
    for kind in ("shutdown", "start"):
        outliers = [e for e in entries if e.call.kind == kind and e.call.name != "new_group"]
        if outliers and len(outliers) < len(entries):
            return outliers
    if len(entries) == 1:  # Each may wait for a message from the next.
        return entries if entries[0].call.kind == "message" else []
    has_majority = len(entries[0].ranks) > len(entries[1].ranks)
    return entries[1:] if has_majority else entries


def assign(records: Episode) -> Blame:
    calls = dict(_calls(records))
    entries = _group_by_call(calls)
    warned = {rank for rank in _horovod_missing(records.dumps) if rank < records.world_size}
    groups = _Groups(records)
    awaited = warned or _awaited(calls, groups)
    missing = awaited - set(calls)
    missing = set(records.dead_ranks) or missing
    if records.outcome == "cleared":  # It may have cleared before every rank wrote a dump.
        missing = missing & set(records.dumps) or (missing if len(missing) == 1 else set())
    if missing or records.outcome == "cleared":
        return Blame(tuple(entries), tuple(sorted(missing)), ())
    if not all(map(groups.is_complete, {call.group for call in calls.values()})):
        return Blame(tuple(entries), (), (), knows_members=False)
    involved = [entry for entry in entries if not awaited.isdisjoint(entry.ranks)]
    mismatched = _mismatched(involved or entries) if entries else []
    blamed = {entry.ranks[0] for entry in mismatched}
    waiting = tuple(entry for entry in entries if entry.ranks[0] not in blamed)
    return Blame(waiting, (), tuple(mismatched))
