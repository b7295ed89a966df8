"""Finds the ranks that are to blame for a stall, in time linear in the number of ranks.

The first rule that finds any decides:

1. an awaited rank that waits for nobody;
2. a receive that fits no message sent to it, when its sender can send no other;
3. a cycle of messages;
4. the minority at the first divergence;
5. ranks that have finished while others wait, or those others if they are fewer;
6. any other cycle: its minority, or else all of it.
"""

from __future__ import annotations

import re
from typing import Iterable, Iterator, NamedTuple

from forkguard.diagnosis.calls import causes
from forkguard.diagnosis.calls.divergence import (
    Comparison,
    Divergence,
    RanksInCall,
    Table,
    operation,
)
from forkguard.diagnosis.calls.groups import Groups
from forkguard.diagnosis.calls.messages import Sent
from forkguard.diagnosis.calls.wording import shown
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.stalls.episodes import Episode
from forkguard.diagnosis.stalls.states import History
from forkguard.diagnosis.stalls.wait_graph import WaitGraph, call_key
from forkguard.records.calls import Call
from forkguard.records.dumps import Dump

_HOROVOD_LINE = re.compile(r"^(\d{1,7})!?: \[([^,\]\n]*)", re.M)


class Fault(NamedTuple):
    """Ranks that are to blame for a call which they have made."""

    ranks: tuple[int, ...]
    call: Call
    cause: str  # a key of catalogue.stall.CAUSES
    sent: Sent | None = None  # the message that its receive does not fit


class Verdict(NamedTuple):
    missing: tuple[int, ...] = ()  # waited for, and in no call that could end the wait
    faults: tuple[Fault, ...] = ()
    divergence: Divergence | None = None
    cycle: tuple[int, ...] = ()


class Blame(NamedTuple):
    verdict: Verdict
    waiting: tuple[RanksInCall, ...]  # every waiting rank; the largest set first
    groups: Groups
    graph: WaitGraph
    comparison: Comparison | None
    knows_members: bool  # of every group that ranks wait in


def _horovod_missing(dumps: dict[int, Dump]) -> dict[int, str]:
    """Return the ranks that Horovod reports missing, each with a tensor that it has not sent."""
    texts = (dump.horovod_missing or "" for dump in dumps.values())
    return {int(rank): name for text in texts for rank, name in _HOROVOD_LINE.findall(text)}


def _waits(records: Episode) -> Iterator[tuple[int, Call]]:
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


def _posted(entry: RanksInCall) -> Call:
    """Return the call that the ranks wait for, if its line is known."""
    return entry.awaited if entry.awaited and entry.awaited.where else entry.call


def _among_known(missing: set[int], known: Iterable[int]) -> Verdict:
    """A rank that had no time for its dump may have been waiting too, unless it is alone."""
    ranks = missing.intersection(known) or (missing if len(missing) == 1 else ())
    return Verdict(tuple(sorted(ranks)))


class _Case:
    def __init__(self, records: Episode, history: History) -> None:
        self._records = records
        exits = {rank: end for rank, end in history.exits.items() if rank not in records.dumps}
        logs = {rank: end.log for rank, end in exits.items()}
        logs.update((rank, dump.log) for rank, dump in records.dumps.items())
        self.groups, self.table = Groups(logs, records.world_size), Table(logs)
        self._divergences = self.table.first_divergences()
        self.waits = dict(_waits(records))
        requests = {rank: dump.awaited for rank, dump in records.dumps.items()}
        self.graph = WaitGraph(self.waits, requests, self.groups, self._divergences)

        leaving = {rank for rank, call in self.waits.items() if call.kind == "shutdown"}
        ended = {rank for rank, end in exits.items() if not end.status}
        self._ended_badly = exits.keys() - ended
        # A rank that has raised or restarted is in another call because of that.
        self._failed = history.exceptions.keys() & leaving | history.restarts.keys()
        self._finished = (leaving | ended) - self._failed
        # Ranks that shut down wait for all others, which says nothing while any other rank waits.
        self._waiters = self.waits.keys() - leaving or leaving
        self._awaited = self.graph.awaited(self._waiters)

    def by_call(self, ranks: Iterable[int]) -> list[RanksInCall]:
        def key(rank: int) -> object:
            return call_key(self.waits[rank]), *map(call_key, self.graph.blocking[rank][:1])

        entries = []
        for same in group_by(sorted(ranks), key).values():
            call, awaited = self.waits[same[0]], next(iter(self.graph.blocking[same[0]]), None)
            awaited = None if awaited == call else awaited
            entries.append(RanksInCall(call, tuple(same), awaited))
        return sorted(entries, key=lambda entry: -len(entry.ranks))

    def _missing(self) -> Verdict | None:
        warned = {r for r in _horovod_missing(self._records.dumps) if r in self.groups.world}
        held = {rank for rank in self.waits if self.graph.blocking[rank]} - self._failed
        missing = set(self._records.dead_ranks) or (warned or self._awaited) - held - self._finished
        if self._records.outcome == "cleared":  # It may have cleared before every rank's dump.
            missing |= self._awaited & self._finished - self.waits.keys()
            return _among_known(missing, self._records.dumps)
        if self._records.outcome == "stopped" and missing:
            return _among_known(missing, {*self._records.dumps, *self._ended_badly})
        return Verdict(tuple(sorted(missing))) if missing else None

    def _misfit_receives(self) -> Verdict | None:
        in_cycle = self._message_cycles()
        faults = [
            Fault((rank,), call, "unmatched-receive", sent)
            for rank in sorted(self._waiters)
            for call in self.graph.blocking[rank][:1]
            if call.kind == "receive" and shown(call) == call
            for sent in list(self.graph.messages.misfits(rank, call))[:1]
            # Within a cycle, a message from outside it may be meant for later.
            if rank not in in_cycle or sent.sender == self.groups.peer(call)
        ]
        alike = group_by(faults, lambda fault: fault.call.where).values()
        merged = (same[0]._replace(ranks=tuple(f.ranks[0] for f in same)) for same in alike)
        return Verdict(faults=tuple(merged)) if faults else None

    def _message_cycles(self) -> set[int]:
        blocking = self.graph.blocking
        in_messages = (r for r in self._waiters if any(shown(c).is_message for c in blocking[r]))
        return self.graph.deadlocked(in_messages)

    def _of_cycle(self, faults: Iterable[Fault]) -> Verdict:
        found = tuple(faults)
        cycles = (self.graph.cycle_through(fault.ranks[0]) for fault in found[:4])
        return Verdict(faults=found, cycle=next(filter(None, cycles), ()))

    def _message_cycle(self) -> Verdict | None:
        ranks = self._message_cycles()
        if not self._awaited and all(shown(self.waits[r]).is_message for r in self._waiters):
            ranks = self._waiters  # Each waits for a message from any other.
        faults = [Fault(e.ranks, _posted(e), "message-cycle") for e in self.by_call(ranks)]
        return self._of_cycle(faults) if faults else None

    def _of_divergence(self, found: Divergence) -> Verdict:
        sides = causes.blamed_sides(found, self.table)
        earlier = self.table.first_lone_call(found.group, sides[0].ranks)
        if earlier and earlier.number < found.number:
            found, sides = earlier, earlier.sides[-1:]
        faults = (Fault(s.ranks, s.call, causes.cause_of(s, found, self.table)) for s in sides)
        return Verdict(faults=tuple(faults), divergence=found)

    def _divergence(self) -> Verdict | None:
        """Prefer a group in which a rank waits: calls can differ elsewhere without harm to this."""
        blocking = (call for rank in self._waiters for call in self.graph.blocking[rank])
        waited_in = [call.group for call in blocking if call.group in self._divergences]
        group = next(
            iter(waited_in), None if self._awaited else next(iter(self._divergences), None)
        )
        return self._of_divergence(self._divergences[group]) if group else None

    def _early_end(self) -> Verdict | None:
        finished = self._awaited & self._finished
        stranded = [rank for rank in self._waiters if rank not in self._finished]
        if not finished or not stranded:
            return None
        entries = self.by_call(stranded)
        call = entries[0].awaited or entries[0].call
        ranks = entries[0].ranks if len(entries) == 1 else ()
        lone = self.table.first_lone_call(call.group, ranks) if ranks else None
        if lone:
            return self._of_divergence(lone)
        is_for_all = not shown(call).is_message and call.kind != "start"
        if ranks and is_for_all and len(ranks) < len(finished):
            return Verdict(faults=(Fault(ranks, call, "extra-call"),))
        return Verdict(missing=tuple(sorted(finished)))

    def _share(self, entry: RanksInCall) -> float:
        call = shown(entry.awaited or entry.call)
        if call.is_numbered:
            return self.groups.share_that_entered(call)
        return len(entry.ranks) / max(1, len(self.groups.members(call.group)))

    def _cycle(self) -> Verdict | None:
        entries = self.by_call(self.graph.deadlocked(self._waiters))
        starting = [e for e in entries if e.call.kind == "start" and not e.call.number]
        shares = [self._share(entry) for entry in entries[:64]]
        fewest = [e for e, share in zip(entries, shares) if share == min(shares) and share < 1 / 2]
        blamed = starting or fewest or entries

        def cause(entry: RanksInCall) -> str:
            own, *others = (shown(each.awaited or each.call) for each in (entry, *entries[:8]))
            alike = (call for call in others if operation(call.name) == operation(own.name))
            is_alike = any(call.group != own.group for call in alike)
            return "different-communicator" if is_alike else "different-call"

        if len(entries) < 2:
            return None
        faults = (Fault(e.ranks, _posted(e), cause(e)) for e in blamed)
        return self._of_cycle(faults)

    def knows_members(self) -> bool:
        used = {call.group for calls in self.graph.blocking.values() for call in calls}
        return all(map(self.groups.is_complete, used))

    def verdict(self) -> Verdict:
        rules = [self._missing, self._misfit_receives, self._divergence]
        if self.knows_members():
            rules[2:] = self._message_cycle, self._divergence, self._early_end, self._cycle
        return next((found for rule in rules if (found := rule()) is not None), Verdict())


def assign(records: Episode, history: History = History()) -> Blame:  # noqa: B008
    case = _Case(records, history)
    verdict = case.verdict()
    comparison = verdict.divergence and case.table.around(verdict.divergence)
    waiting = tuple(case.by_call(case.waits))
    return Blame(verdict, waiting, case.groups, case.graph, comparison, case.knows_members())
