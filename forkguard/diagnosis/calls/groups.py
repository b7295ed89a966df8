"""Who belongs to each group, and how far each member has come in it."""

from __future__ import annotations

import functools
from typing import Hashable, Mapping

from forkguard.records.calls import UNKNOWN_GROUP, Call, Log, Membership

Logs = Mapping[int, Log]  # by rank


class Groups:
    def __init__(self, logs: Logs, world_size: int) -> None:
        self.logs = logs
        self.world = frozenset(range(world_size))
        self._members: dict[int, dict[int, Membership]] = {}
        self._world_rank: dict[tuple[int, int], int] = {}
        for rank, log in logs.items():
            for group, membership in log.groups:
                self._members.setdefault(group, {})[rank] = membership
                self._world_rank[group, membership.rank] = rank
        # These ranks have listed no groups, so they may be members of any.
        self._unlisted = self.world - {rank for rank, log in logs.items() if log.groups}
        self.members = functools.lru_cache(maxsize=None)(self._members_of)
        self.fewest_entered = functools.lru_cache(maxsize=None)(self._fewest_entered)

    def _any_member(self, group: int | None) -> Membership | None:
        return next(iter(self._members.get(group or 0, {}).values()), None)

    def _members_of(self, group: int | None) -> frozenset[int]:
        """A call with no group involves every rank. One with an unknown group involves nobody."""
        member, known = self._any_member(group), self._members.get(group or 0, {})
        if group is None or (member and member.size >= len(self.world)):
            return self.world
        if group == UNKNOWN_GROUP or not member:
            return frozenset()
        return frozenset(known) | (self._unlisted if len(known) < member.size else frozenset())

    def is_complete(self, group: int | None) -> bool:
        member = self._any_member(group)
        size = min(len(self.world), member.size) if member else 1
        return len(self.members(group)) >= size

    def entered(self, group: int | None, rank: int) -> int:
        """Return how many of the group's collectives the rank has entered."""
        member = self._members.get(group or 0, {}).get(rank)
        if member or rank not in self.logs:
            return member.calls if member else 0
        own = (call for call in self.logs[rank].calls if call.group == group and call.is_numbered)
        return max((call.number or 0 for call in own), default=0)  # It has left the group.

    def _fewest_entered(self, group: int | None) -> int:
        return min((self.entered(group, rank) for rank in self.members(group)), default=0)

    def peer(self, call: Call) -> int | None:
        """Return the other side or the root, as a rank of the job."""
        if call.peer is None or call.group is None:
            return None
        member = self._any_member(call.group)
        rank = self._world_rank.get((call.group, call.peer))
        if rank is None and member and member.size == len(self.world):
            return call.peer if self._is_in_world_order(call.group) else None
        return rank

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def _is_in_world_order(self, group: int) -> bool:
        return all(member.rank == rank for rank, member in self._members[group].items())

    def index(self, group: int | None, rank: int) -> int | None:
        """Return the rank's own number in the group."""
        member = self._members.get(group or 0, {}).get(rank)
        return member.rank if member else None

    def described(self, group: int | None) -> Membership | None:
        """Return a member's view of the group, for its name."""
        return self._any_member(group)

    def role(self, group: int | None) -> Hashable:
        """Groups with one name, or made at one line, play one part: a mesh's rows, for example."""
        member = self._any_member(group)
        return (member and (member.name or member.made_at)) or group

    def share_that_entered(self, call: Call) -> float:
        """Of the ranks with a group in this role, the share that has entered this call in one."""
        role = self.role(call.group)
        has_entered: dict[int, bool] = {}
        for group, members in self._members.items():
            for rank, member in members.items() if self.role(group) == role else ():
                has_entered[rank] = has_entered.get(rank) or member.calls >= (call.number or 0)
        return sum(has_entered.values()) / max(1, len(has_entered))
