"""A job in which no process makes progress, and no rank waits for another."""

from __future__ import annotations

from typing import Iterator, Sequence

from forkguard._util.text import counted, duration, ranks_phrase
from forkguard.catalogue import Advice
from forkguard.catalogue import stall as catalogue
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import sentences, stacks, states
from forkguard.diagnosis.stalls.episodes import Episode
from forkguard.diagnosis.stalls.model import Stall
from forkguard.diagnosis.stalls.states import MissingRanks
from forkguard.records.dumps import Dump

_MAX_LISTED = 3


def _state_of(dump: Dump) -> MissingRanks:
    found = states.of_dump((), dump._replace(activity="idle"), is_cleared=False)
    frames = dump.main.python_stack if dump.main else ()
    if any("/elastic/rendezvous/" in f.file or f.function == "_rendezvous" for f in frames):
        return found._replace(cause="rendezvous", where=None, source=None)
    return found if found.cause in catalogue.IDLE_CAUSES else found._replace(cause="blocked")


def _places(dumps: Sequence[Dump]) -> Iterator[tuple[MissingRanks, list[Dump]]]:
    """Yield the processes at each place, the odd one out first."""

    def place(pair: tuple[MissingRanks, Dump]) -> object:
        state = pair[0]
        return state.cause, state.where, state.child and state.child.threads[0].where

    alike = group_by(((_state_of(dump), dump) for dump in dumps), place).values()
    for same in sorted(alike, key=lambda same: (same[0][0].cause != "fork-deadlock", len(same))):
        ranks = sorted(dump.author.rank for _, dump in same if dump.author.rank is not None)
        yield same[0][0]._replace(ranks=tuple(ranks)), [dump for _, dump in same]


def _explanation(entry: MissingRanks, dumps: list[Dump]) -> Iterator[str]:
    process = dumps[0].process
    who = f"{process.name} {process.pid}" if process else "a process"
    who = (
        ranks_phrase(entry.ranks)
        if entry.ranks
        else counted(len(dumps), "process")
        if dumps[1:]
        else who
    )
    values = {**sentences.placeholders(entry, dumps[0], None), "ranks": who}
    return sentences.of_cause(catalogue.IDLE_CAUSES[entry.cause], len(dumps), values)


def finding(records: Episode) -> Finding:
    dumps = list(records.dumps.values()) or list(records.unranked)
    places = list(_places(dumps))
    first = places[0][0]
    why = [catalogue.NO_PROGRESS.format(length=duration(records.waited))]
    why += [line for entry, same in places[:_MAX_LISTED] for line in _explanation(entry, same)]
    if rest := sum(len(same) for _, same in places[_MAX_LISTED:]):
        why.append(f"At other lines: {counted(rest, 'more process')}.")
    why += catalogue.OUTCOMES.get(records.outcome, ())
    cause = catalogue.IDLE_CAUSES[first.cause]
    deadlock = first.child and first.child.deadlock
    advice = Advice(
        catalogue.TITLES["rendezvous" if first.cause == "rendezvous" else "no-progress"],
        tuple(why),
        deadlock.fixes
        if deadlock
        else cause.fixes_for("python" if first.where and first.source else ""),
        (),
        cause.no_help,
    )
    blamed = [entry for entry, _ in places if not deadlock or entry.cause == first.cause]
    stall = Stall(
        records.outcome,
        records.began,
        records.waited,
        (),
        tuple(blamed),
        stacks.merged(dumps),
        is_idle=True,
    )
    ranks = tuple(sorted(rank for entry in blamed for rank in entry.ranks))
    severity = "error" if deadlock and records.outcome != "cleared" else "warning"
    heading = "stall", severity, advice.headline, advice
    return Finding(*heading, ranks, where=first.where, stall=stall, line=first.source)
