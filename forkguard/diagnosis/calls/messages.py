"""Pairs sends with receives, by their numbers on each channel between two ranks."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Iterator, NamedTuple

from forkguard.diagnosis.calls.groups import Groups
from forkguard.records.calls import Call, Log


class Sent(NamedTuple):
    sender: int
    call: Call


def _count(log: Log, group: int | None, peer: int | None, *, received: bool) -> int:
    return (log.channels or {}).get((group or 0, peer), (0, 0))[received]


def _takes_any_sender(log: Log, group: int | None) -> bool:
    return bool(_count(log, group, None, received=True))


class Messages:
    def __init__(self, groups: Groups) -> None:
        self._groups, self._logs = groups, groups.logs

    @functools.cached_property
    def _unclaimed(self) -> Counter[tuple[int, int | None]]:
        """By receiver and group: the messages for which no receive names their sender."""
        unclaimed: Counter[tuple[int, int | None]] = Counter()
        for sender, log in self._logs.items():
            for (group, peer), (sent, _) in (log.channels or {}).items():
                receiver = self._groups.peer(Call("", "send", group, peer=peer))
                if receiver is not None and receiver in self._logs:
                    own = self._groups.index(group, sender)
                    claimed = _count(self._logs[receiver], group, own, received=True)
                    unclaimed[receiver, group] += max(0, sent - claimed)
        return unclaimed

    def has_counterpart(self, rank: int, call: Call) -> bool:
        """Whether the other side has posted as many messages. Tags may differ."""
        if not call.number or call.kind not in ("send", "receive"):
            return False
        if call.peer is None:
            return self._unclaimed[rank, call.group] >= call.number
        peer = self._groups.peer(call)
        if peer is None or peer not in self._logs:
            return False
        log, own = self._logs[peer], self._groups.index(call.group, rank)
        if _count(log, call.group, own, received=call.kind == "send") >= call.number:
            return True
        from_any = _count(log, call.group, None, received=True) if call.kind == "send" else 0
        return bool(from_any) and from_any >= self._unclaimed[peer, call.group]

    def lacks_counts(self, call: Call) -> bool:
        """Whether a side has too many peers to tell if this message has a counterpart."""
        peer = self._groups.peer(call) if call.kind in ("send", "receive") else None
        log = None if peer is None else self._logs.get(peer)
        return log is not None and (not call.number or log.channels is None)

    @functools.cached_property
    def _newest_sends(self) -> dict[int | None, dict[tuple[int, int | None], Call]]:
        """By receiver, and then by sender and group."""
        sends: dict[int | None, dict[tuple[int, int | None], Call]] = {}
        for sender, log in self._logs.items():
            for call in log.calls:
                if call.kind == "send":
                    sends.setdefault(self._groups.peer(call), {})[sender, call.group] = call
        return sends

    def _fits(self, sent: Sent, receive: Call) -> bool:
        return (
            receive.kind == "receive"
            and receive.group == sent.call.group
            and receive.tag in (None, sent.call.tag)
            and receive.peer in (None, self._groups.index(receive.group, sent.sender))
        )

    def _is_unreceived(self, rank: int, sent: Sent) -> bool:
        log, group = self._logs[rank], sent.call.group
        if log.channels is None:
            return False
        if _takes_any_sender(log, group):  # The counts do not say whose message was taken.
            senders = (key[0] for key in self._newest_sends[rank] if key[1] == group)
            own = self._groups.index(group, rank)
            posted = sum(_count(self._logs[s], group, own, received=False) for s in senders)
            taken = sum(counts[1] for key, counts in log.channels.items() if key[0] == group)
            peers = None
        else:
            peers = (self._groups.index(group, sent.sender),)
            posted, taken = sent.call.number or 0, _count(log, group, peers[0], received=True)
        receives = [call for call in log.calls if call.kind == "receive" and call.group == group]
        receives = [call for call in receives if not peers or call.peer in peers]
        open_ones = [call for call in receives if call.state != "done"]
        fitting = receives if peers is None else open_ones
        return posted > taken - len(open_ones) and not any(self._fits(sent, c) for c in fitting)

    def misfits(self, rank: int, receive: Call) -> Iterator[Sent]:
        """Yield the messages to this rank that it has not received, and is not asking for."""
        for (sender, _), call in self._newest_sends.get(rank, {}).items():
            sent = Sent(sender, call)
            if not self._fits(sent, receive) and self._is_unreceived(rank, sent):
                yield sent
