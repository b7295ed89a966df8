"""Finds the first collective of each group at which the ranks' calls differ."""

from __future__ import annotations

import functools
import re
from collections import Counter
from typing import Callable, Hashable, Iterable, Iterator, NamedTuple, Sequence

from forkguard.diagnosis.calls.groups import Logs
from forkguard.diagnosis.grouping import group_by
from forkguard.records.calls import Call
from forkguard.records.sites import Frame

_CALLS_AROUND = 3
_MOST_SIDES_SHOWN = 4


class RanksInCall(NamedTuple):
    call: Call
    ranks: tuple[int, ...]
    awaited: Call | None = None  # the earlier call that a wait is for


class Divergence(NamedTuple):
    group: int
    number: int
    aspect: str  # operation, type, count or root; or line, if nothing else differs
    sides: tuple[RanksInCall, ...]  # the largest first

    @property
    def minority(self) -> tuple[RanksInCall, ...]:
        """All sides, if none is the largest."""
        has_majority = len(self.sides[0].ranks) > len(self.sides[1].ranks)
        return self.sides[1:] if has_majority else self.sides


class Comparison(NamedTuple):
    """The calls around a divergence, side by side."""

    number: int
    columns: tuple[tuple[int, ...], ...]  # the ranks of each
    rows: tuple[tuple[int, tuple[Call | None, ...]], ...]  # each with its number


@functools.lru_cache(maxsize=None)
def operation(name: str) -> str:
    """torch has several names for each operation, in Python and in its flight recorder."""
    if name.startswith(("MPI_", "nccl")):
        return name
    return re.sub("_|base$|single|into_tensor|_tensor|coalesced|all_reduce_(?=barrier)", "", name)


_ASPECTS: dict[str, Callable[[Call], Hashable]] = {
    "operation": lambda call: operation(call.name),
    "type": lambda call: call.type and call.type.lstrip("u"),  # The same bits are a common liberty.
    "count": lambda call: call.count,
    "root": lambda call: call.peer,
}


def _sides(calls: dict[Call, list[int]], value_of: Callable[[Call], Hashable]) -> list[RanksInCall]:
    """Leave out the calls whose value is not known."""
    known = (call for call in calls if value_of(call) is not None)
    sides = [
        RanksInCall(
            max(same, key=lambda call: (bool(call.where), len(calls[call]))),
            tuple(sorted(rank for call in same for rank in calls[call])),
        )
        for same in group_by(known, value_of).values()
    ]
    return sorted(sides, key=lambda side: (-len(side.ranks), side.ranks))


class Table:
    """Every rank's collectives, by group and number."""

    def __init__(self, logs: Logs) -> None:
        self._logs = logs
        self._calls: dict[int, dict[int, dict[Call, list[int]]]] = {}
        # Most ranks have the very same calls, which the reader has interned.
        alike = group_by(logs, lambda rank: (id(logs[rank].calls), id(logs[rank].firsts)))
        for ranks in alike.values():
            for call in self._numbered(ranks[0]).values():
                self.add(call, ranks)

    def _numbered(self, rank: int) -> dict[tuple[int | None, int | None], Call]:
        calls = (*self._logs[rank].firsts, *self._logs[rank].calls)
        return {(call.group, call.number): call for call in calls if call.is_numbered}

    def add(self, call: Call, ranks: Iterable[int]) -> None:
        by_number = self._calls.setdefault(call.group or 0, {})
        by_number.setdefault(call.number or 0, {}).setdefault(call, []).extend(ranks)

    def call_of(self, rank: int, group: int | None, number: int) -> Call | None:
        return self._numbered(rank).get((group, number)) if rank in self._logs else None

    def _first_in(self, group: int) -> Iterator[Divergence]:
        for number, calls in sorted(self._calls[group].items()):
            for aspect, value_of in _ASPECTS.items() if len(calls) > 1 else ():
                sides = _sides(calls, value_of)
                if len(sides) > 1:
                    yield Divergence(group, number, aspect, tuple(sides))
                    return

    def first_divergences(self) -> dict[int, Divergence]:
        """By group."""
        return {group: found for group in self._calls for found in self._first_in(group)}

    def ranks_at(self, where: Frame | None) -> set[int]:
        """Return the ranks that are known to have made a collective at this line."""
        return {
            rank
            for by_number in self._calls.values()
            for calls in by_number.values()
            for call, ranks in calls.items()
            if call.where == where
            for rank in ranks
        }

    def is_lone(self, side: RanksInCall, others: RanksInCall) -> bool:
        """Whether only these ranks call from their line, while they do call from the others'."""
        own = set(side.ranks)
        if not side.call.where or self.ranks_at(side.call.where) - own:
            return False
        return not own.isdisjoint(self.ranks_at(others.call.where))

    def first_lone_call(self, group: int | None, ranks: Sequence[int]) -> Divergence | None:
        """An extra call can match the others' next one in all but its line, and hang only later."""
        for number, calls in sorted(self._calls.get(group or 0, {}).items()):
            sides = _sides(calls, lambda call: call.where or "") if len(calls) > 1 else []
            own = next((side for side in sides if side.ranks == tuple(ranks)), None)
            others = [side for side in sides if side is not own]
            if own and others and self.is_lone(own, others[0]):
                return Divergence(group or 0, number, "line", (*others, own))
        return None

    def is_reordered(self, found: Divergence) -> bool:
        """Whether the two largest sides make the same calls from there on, in another order."""
        first, second = (self._numbered(side.ranks[0]) for side in found.sides[:2])
        balance: Counter[Hashable] = Counter()
        for number in range(found.number, found.number + len(first)):
            pair = first.get((found.group, number)), second.get((found.group, number))
            if not (pair[0] and pair[1]):
                break
            for call, sign in zip(pair, (1, -1)):
                assert call
                balance[tuple(value_of(call) for value_of in _ASPECTS.values())] += sign
            if not any(balance.values()):
                return True
        return False

    def around(self, found: Divergence) -> Comparison:
        sides = found.sides[:_MOST_SIDES_SHOWN]
        logs = [{**self._numbered(side.ranks[0]), found[:2]: side.call} for side in sides]
        numbers = range(found.number - _CALLS_AROUND, found.number + _CALLS_AROUND + 1)
        rows = ((n, tuple(log.get((found.group, n)) for log in logs)) for n in numbers)
        columns = tuple(side.ranks for side in sides)
        return Comparison(found.number, columns, tuple(row for row in rows if any(row[1])))
