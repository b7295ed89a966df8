"""Who waits for whom. A collective is a node of its own, so the graph grows with the ranks."""

from __future__ import annotations

from collections import Counter, deque
from typing import Callable, Hashable, Iterable, Iterator, Mapping

from forkguard.diagnosis.calls.divergence import Divergence
from forkguard.diagnosis.calls.groups import Groups
from forkguard.diagnosis.calls.messages import Messages
from forkguard.diagnosis.calls.wording import shown
from forkguard.records.calls import UNKNOWN_GROUP, Call

Node = Hashable  # a rank, or a tuple for a call that several ranks wait in


def call_key(call: Call) -> Hashable:
    """The same for the ranks that wait in one call."""
    call = shown(call)
    if call.kind in ("start", "shutdown") and not call.number:
        return call.kind
    if call.is_message or call.kind in ("own-calls", "gpu"):
        return call.name, call.group, call.where
    return call.name, call.group, call.number, call.label


class WaitGraph:
    """`waits` has each waiting rank's call, and `requests` the calls that such a wait is for."""

    def __init__(
        self,
        waits: Mapping[int, Call],
        requests: Mapping[int, tuple[Call, ...]],
        groups: Groups,
        divergences: Mapping[int, Divergence],
    ) -> None:
        self._waits, self._groups, self._divergences = waits, groups, divergences
        self.messages = Messages(groups)
        self.edges: dict[Node, list[Node]] = {}
        self._lock_holders = {
            (rank, call.group, call.peer)
            for rank, log in (groups.logs.items() if self._has_lock_wait() else ())
            for call in log.calls
            if call.kind == "lock" and call.state == "enqueued" and not self._waits_in(rank, call)
        }
        # The calls that keep each rank. Empty for one that is only waiting for its own GPU.
        self.blocking = {
            r: self._blocking(r, call, requests.get(r, ())) for r, call in waits.items()
        }
        for rank, calls in self.blocking.items():
            self.edges[rank] = [node for call in calls for node in self._targets(rank, call)]

    def _has_lock_wait(self) -> bool:
        return any(call.kind == "lock" for call in self._waits.values())

    def _waits_in(self, rank: int, lock: Call) -> bool:
        return (
            rank in self._waits
            and self._waits[rank][:3] == lock[:3]
            and self._waits[rank].peer == lock.peer
        )

    def _is_unmatched(self, rank: int, call: Call) -> bool:
        if call.is_message:
            return not self.messages.has_counterpart(rank, call)
        found, number = self._divergences.get(call.group or 0), call.number or 0
        return number > self._groups.fewest_entered(call.group) or bool(
            found and number >= found.number
        )

    def _unfinished(self, rank: int) -> list[Call]:
        """Return the rank's first call that cannot finish in each group, and all such messages."""
        log = self._groups.logs[rank]
        calls = [call for call in log.calls if call.state in ("enqueued", "unseen") and call.number]
        unmatched = [call for call in calls if self._is_unmatched(rank, call)]
        firsts = {call.group: call for call in reversed(unmatched) if call.is_numbered}
        chosen = [*firsts.values(), *(call for call in unmatched if call.is_message)]
        # Without the recorder, the end of a call on the GPU is not known.
        pending = [call for call in calls if call.state == "enqueued"][:1]
        return chosen or pending or ([] if log.has_recorder else calls[-1:])

    def _blocking(self, rank: int, call: Call, requests: tuple[Call, ...]) -> list[Call]:
        if call.kind in ("own-calls", "gpu") or call.state == "unseen":
            is_explained = call.kind == "gpu"
            return self._unfinished(rank) or ([] if is_explained else [call])
        # Some of the requests of a Waitall may have finished.
        unmatched = [each for each in requests if self._is_unmatched(rank, each)]
        certain = [each for each in unmatched if not self.messages.lacks_counts(each)]
        is_ambiguous = not certain and len(set(map(self._groups.peer, unmatched))) > 1
        if call.kind == "message" and (is_ambiguous or not requests):
            return [call._replace(group=call.group or UNKNOWN_GROUP)]  # It blames no rank.
        return certain or unmatched or list(requests) or [call]

    def _shared(self, node: Node, targets: Callable[[], Iterable[int]]) -> list[Node]:
        if node not in self.edges:
            self.edges[node] = list(targets())
        return [node]

    def _behind(self, call: Call) -> list[int]:
        groups, number = self._groups, call.number or 0
        members = groups.members(call.group)
        behind = [rank for rank in members if groups.entered(call.group, rank) < number]
        if behind or not call.name.startswith("MPI_"):
            return behind

        def has_left(rank: int) -> bool:
            same = (c for c in groups.logs[rank].calls if c[2:4] == call[2:4] and c.is_numbered)
            return rank in groups.logs and next(same, call).state != "enqueued"

        # MPI moves a nonblocking collective on only inside its own calls.
        return [rank for rank in members if rank not in self._waits and not has_left(rank)]

    def _targets(self, rank: int, call: Call) -> list[Node]:
        if call.is_numbered:
            return self._shared((call.group, call.number), lambda: self._behind(call))
        peer = self._groups.peer(call) if call.is_message else None
        if call.kind == "lock":
            holders = [
                holder
                for holder, group, target in self._lock_holders
                if holder != rank
                and group == call.group
                and (target == call.peer or None in (target, call.peer))
            ]
            if holders:
                return list(holders)
        if peer is not None:
            return [peer]
        key = call_key(self._waits[rank])

        def elsewhere() -> Iterator[int]:
            for member in self._groups.members(call.group):
                if member not in self._waits or call_key(self._waits[member]) != key:
                    yield member

        return self._shared((key, call.group), elsewhere)

    def awaited(self, ranks: Iterable[int]) -> set[int]:
        """Return the ranks that these wait for directly."""
        nodes = {node for rank in ranks for node in self.edges.get(rank, ())}
        reached = (self.edges[node] if isinstance(node, tuple) else [node] for node in nodes)
        return {rank for some in reached for rank in some if isinstance(rank, int)}

    def deadlocked(self, ranks: Iterable[int]) -> set[int]:
        """Return those of these ranks that lie on cycles among them, or between two cycles."""
        kept = set(ranks)
        edges: dict[Node, list[Node]] = {
            node: [t for t in targets if isinstance(t, tuple) or t in kept]
            for node, targets in self.edges.items()
            if isinstance(node, tuple) or node in kept
        }
        for _ in range(2):  # Drop the nodes that nobody waits for; then, reversed, those that end.
            waiters = Counter(target for targets in edges.values() for target in targets)
            loose = [node for node in edges if not waiters[node]]
            while loose:
                for target in edges.pop(loose.pop(), ()):
                    waiters[target] -= 1
                    loose += [] if waiters[target] else [target]
            reverse: dict[Node, list[Node]] = {node: [] for node in edges}
            for node, targets in edges.items():
                for target in targets:
                    reverse.setdefault(target, []).append(node)
            edges = reverse
        return {node for node in edges if isinstance(node, int)}

    def cycle_through(self, start: int) -> tuple[int, ...]:
        """Return the ranks of a shortest cycle, in the order of their waits, or none."""
        came_from: dict[Node, Node] = {}
        queue: deque[Node] = deque([start])
        while queue and start not in came_from:
            node = queue.popleft()
            for target in self.edges.get(node, ()):
                if target not in came_from:
                    came_from[target] = node
                    queue.append(target)
        path = [came_from[start]] if start in came_from else []
        while path and path[-1] != start:
            path.append(came_from[path[-1]])
        return tuple(node for node in reversed(path) if isinstance(node, int))
