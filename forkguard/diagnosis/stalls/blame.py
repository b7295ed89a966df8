"""Names the ranks that the others wait for, in time linear in the number of ranks."""

from __future__ import annotations

import re
from typing import Hashable, Iterator, NamedTuple

from forkguard.diagnosis.stalls.episodes import Episode
from forkguard.records.dumps import Call, Dump, Membership

# mpi4py makes these of sends, receives and a broadcast, on a communicator of its own.
_PICKLED = re.compile(r"\.(allreduce|reduce|scan|exscan)\(")
_UNKNOWN_GROUP = 2  # as in csrc/stalls/groups.h
_HOROVOD_LINE = re.compile(r"^(\d{1,7})!?: \[([^,\]\n]*)", re.M)


class Camp(NamedTuple):
    """Ranks that are in the same call."""

    call: Call
    ranks: tuple[int, ...]


class Blame(NamedTuple):
    waiting: tuple[Camp, ...]  # the largest first
    absent: tuple[int, ...]  # waited for, and in no call
    astray: tuple[Camp, ...]  # waited for, and in another call
    knows_members: bool = True  # of every group that ranks wait in


def shown(call: Call) -> Call:
    """Return the call as the job wrote it."""
    pickled = _PICKLED.search(call.source or "") if call.name.startswith("MPI_") else None
    return Call(pickled[1], where=call.where, source=call.source) if pickled else call


def _camp_key(call: Call) -> Hashable:
    if call.kind in ("start", "shutdown"):
        return call.kind, call.name == "new_group"
    if call.kind == "message":
        return call.name, call.group, call.where
    return call.name, call.group, call.number, call.label


def _camps(calls: dict[int, Call]) -> list[Camp]:
    ranks: dict[Hashable, list[int]] = {}
    for rank, call in sorted(calls.items()):
        ranks.setdefault(_camp_key(shown(call)), []).append(rank)
    camps = []
    for members in ranks.values():
        call = shown(calls[members[0]])
        camps.append(Camp(call._replace(peer=None) if members[1:] else call, tuple(members)))
    return sorted(camps, key=lambda camp: -len(camp.ranks))


class _Groups:
    def __init__(self, episode: Episode) -> None:
        self._world = frozenset(range(episode.world_size))
        self._members: dict[int, dict[int, Membership]] = {}
        self._world_rank: dict[tuple[int, int], int] = {}
        for rank, dump in episode.dumps.items():
            for group, membership in dump.groups:
                self._members.setdefault(group, {})[rank] = membership
                self._world_rank[group, membership.rank] = rank
        self._untold = self._world - {rank for rank, dump in episode.dumps.items() if dump.groups}

    def members(self, group: int | None) -> frozenset[int]:
        known = self._members.get(group or 0)
        if not known:
            return self._world
        size = next(iter(known.values())).size
        if size >= len(self._world):
            return self._world
        return frozenset(known) | (self._untold if len(known) < size else frozenset())

    def is_complete(self, group: int | None) -> bool:
        known = self._members.get(group or 0, {})
        size = min(len(self._world), next((member.size for member in known.values()), 0))
        return group != _UNKNOWN_GROUP and len(self.members(group)) >= size

    def have_passed(self, call: Call) -> set[int]:
        """The root of a broadcast, for one, need not wait for the others."""
        members = self._members.get(call.group or 0, {}) if call.number else {}
        return {rank for rank, member in members.items() if member.calls >= (call.number or 0)}

    def peer(self, call: Call) -> int | None:
        if call.peer is None or call.group is None:
            return None
        return self._world_rank.get((call.group, call.peer))


def _awaited(calls: dict[int, Call], groups: _Groups) -> set[int]:
    awaited: set[int] = set()
    vague: dict[tuple[int | None, int | None], Call] = {}
    for call in calls.values():
        peer = groups.peer(call)
        if peer is None:
            vague[call.group, call.number] = call
        else:
            awaited.add(peer)
    for call in vague.values():
        members = groups.members(call.group)
        behind = members - groups.have_passed(call)
        awaited |= behind or members
    return awaited


def _warning(dumps: dict[int, Dump]) -> dict[int, str]:
    """Return the ranks that Horovod misses, each with a tensor that it is missing from."""
    texts = (dump.horovod_missing or "" for dump in dumps.values())
    return {int(rank): name for text in texts for rank, name in _HOROVOD_LINE.findall(text)}


def _calls(episode: Episode) -> Iterator[tuple[int, Call]]:
    missing = _warning(episode.dumps)
    are_all_missing = len(missing) >= episode.world_size
    for rank, dump in episode.dumps.items():
        if dump.waiting:
            yield rank, dump.waiting
        elif missing and (rank not in missing or are_all_missing):
            # Inside a graph, where no hook fires.
            others = (name for other, name in missing.items() if other != rank)
            main = dump.main
            where, source = (main.where, main.source) if main else (None, None)
            yield rank, Call("a graph", label=next(others, None), where=where, source=source)


def _astray(camps: list[Camp]) -> list[Camp]:
    """Everybody waits, so somebody is in the wrong call."""
    for kind in ("shutdown", "start"):
        odd = [camp for camp in camps if camp.call.kind == kind and camp.call.name != "new_group"]
        if odd and len(odd) < len(camps):
            return odd
    if len(camps) == 1:  # Each may wait for a message from the next.
        return camps if camps[0].call.kind == "message" else []
    has_majority = len(camps[0].ranks) > len(camps[1].ranks)
    return camps[1:] if has_majority else camps


def assign(episode: Episode) -> Blame:
    calls = dict(_calls(episode))
    camps = _camps(calls)
    warned = {rank for rank in _warning(episode.dumps) if rank < episode.world_size}
    groups = _Groups(episode)
    awaited = warned or _awaited(calls, groups)
    absent = awaited - set(calls)
    absent = set(episode.named) or absent
    if episode.outcome == "cleared":  # It may have cleared before every rank could answer.
        absent = absent & set(episode.dumps) or (absent if len(absent) == 1 else set())
    if absent or episode.outcome == "cleared":
        return Blame(tuple(camps), tuple(sorted(absent)), ())
    if not all(map(groups.is_complete, {call.group for call in calls.values()})):
        return Blame(tuple(camps), (), (), knows_members=False)
    involved = [camp for camp in camps if not awaited.isdisjoint(camp.ranks)]
    astray = _astray(involved or camps) if camps else []
    blamed = {camp.ranks[0] for camp in astray}
    return Blame(tuple(camp for camp in camps if camp.ranks[0] not in blamed), (), tuple(astray))
