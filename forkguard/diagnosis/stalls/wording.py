"""Turns each stall into a finding."""

from __future__ import annotations

from typing import Hashable, Iterable, Iterator

from forkguard._util.text import counted, duration, ranks_phrase
from forkguard.catalogue import Advice
from forkguard.catalogue import stall as catalogue
from forkguard.diagnosis.calls import wording as calls
from forkguard.diagnosis.calls.divergence import RanksInCall
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import blame, idle, sentences, stacks, states
from forkguard.diagnosis.stalls.blame import Blame, Fault
from forkguard.diagnosis.stalls.episodes import Episode
from forkguard.diagnosis.stalls.model import Stall, WaitNode
from forkguard.diagnosis.stalls.states import History, MissingRanks
from forkguard.records.calls import Call

_MAX_LISTED = 3
_MAX_IN_CYCLE = 6
_MAX_NODES = 12
_BY_URGENCY = ("dead", "exited-early", "stuck", "different", "slow", "unknown")


def _of_fault(fault: Fault, records: Episode) -> MissingRanks:
    call, dump = fault.call, records.dumps.get(fault.ranks[0])
    # A call from C++ has no line, and many lines can share the site of one from Python.
    is_live = dump and dump.waiting and (not call.where or dump.waiting[:4] == call[:4])
    place = dump.waiting if dump and dump.waiting and is_live else call
    state = fault.cause if fault.cause == "different-communicator" else "different-collective"
    found = MissingRanks(fault.ranks, state, fault.cause, place.where, place.source)
    return found._replace(call=call, sent=fault.sent)


def _missing_ranks(blamed: Blame, records: Episode, history: History) -> list[MissingRanks]:
    """Return them with the most urgent first."""
    found = (
        states.of_rank(rank, records.dumps.get(rank), history, records.outcome)
        for rank in blamed.verdict.missing
    )
    alike = group_by(found, lambda entry: (entry.state, entry.cause, entry.where))
    missing = [same[0]._replace(ranks=tuple(m.ranks[0] for m in same)) for same in alike.values()]
    missing += [_of_fault(fault, records) for fault in blamed.verdict.faults]

    def urgency(entry: MissingRanks) -> int:
        return next(at for at, name in enumerate(_BY_URGENCY) if entry.state.startswith(name))

    return sorted(missing, key=lambda entry: (urgency(entry), len(entry.ranks), entry.ranks))


def _innocent(blamed: Blame, ranks: Iterable[int]) -> Iterator[RanksInCall]:
    guilty = set(ranks)
    for entry in blamed.waiting:
        if own := tuple(rank for rank in entry.ranks if rank not in guilty):
            yield entry._replace(call=calls.shown(entry.call), ranks=own)


def _wait_text(entry: RanksInCall, blamed: Blame) -> str:
    def describe(call: Call) -> str:
        return calls.describe(call, blamed.groups, ranks=len(entry.ranks))

    awaited = entry.awaited and calls.shown(entry.awaited)
    group = calls.on_subgroup(awaited or entry.call, blamed.groups)
    if awaited and awaited.name == entry.call.name:
        return describe(awaited if awaited.where else entry.call) + group
    if not awaited or (entry.call.kind == "own-calls" and not awaited.where):
        return describe(entry.call) + group
    return f"{describe(entry.call)} for {describe(awaited)}{group}"


def _waits(waiting: list[RanksInCall], blamed: Blame, records: Episode) -> Iterator[str]:
    text = catalogue.WAITED if records.outcome == "cleared" else catalogue.WAITS
    for entry in waiting[:_MAX_LISTED]:
        own_wait = max(records.dumps[rank].waited for rank in entry.ranks)
        seconds = records.waited if entry is waiting[0] else own_wait  # 0 if the log lacks it
        values = {
            "ranks": ranks_phrase(entry.ranks),
            "call": _wait_text(entry, blamed),
            "length": f", for {duration(seconds)}" if seconds else "",
        }
        yield sentences.fill(text, len(entry.ranks), values)
    if rest := sum(len(entry.ranks) for entry in waiting[_MAX_LISTED:]):
        yield f"Waiting in other calls: {counted(rest, 'more rank')}."


def _cycle_text(cycle: tuple[int, ...]) -> str:
    steps = [str(rank) for rank in cycle[:_MAX_IN_CYCLE]] + ["..."] * (len(cycle) > _MAX_IN_CYCLE)
    return catalogue.CYCLE.format(steps=" > ".join([*steps, steps[0]]))


def _state_without_blame(blamed: Blame, records: Episode) -> str:
    waits = [entry.call for entry in blamed.waiting]
    if records.outcome == "cleared":
        return "brief"
    if records.outcome == "stopped" and len(records.dumps) < records.world_size:
        return "cut-short"
    if not blamed.knows_members:
        return "members-unknown"
    if any(call.kind == "start" for call in waits):
        return "all-starting"
    on_gpu = (call.kind == "gpu" or call.state == "unseen" for call in waits)
    return "all-on-gpu" if any(on_gpu) else "all-present"


def _advice(
    blamed: Blame, waiting: list[RanksInCall], missing: list[MissingRanks], records: Episode
) -> Advice:
    verdict, is_cleared = blamed.verdict, records.outcome == "cleared"
    why = list(_waits(waiting, blamed, records))
    why += calls.of_divergence(verdict.divergence, blamed.groups) if verdict.divergence else []
    for entry in missing[:_MAX_LISTED]:
        values = sentences.placeholders(entry, records.dumps.get(entry.ranks[0]), blamed.groups)
        why += sentences.of_cause(catalogue.CAUSES[entry.cause], len(entry.ranks), values)
    if rest := [rank for entry in missing[_MAX_LISTED:] for rank in entry.ranks]:
        why.append(f"Also to blame, at other lines: {ranks_phrase(rest)}.")
    why += [_cycle_text(verdict.cycle)] if len(verdict.cycle) > 1 else []
    if missing:
        cause, state = catalogue.CAUSES[missing[0].cause], missing[0].state
        ranks = tuple(r for entry in missing if entry.state == state for r in entry.ranks)
    else:
        state, ranks = _state_without_blame(blamed, records), ()
        cause = catalogue.CAUSES["unplaced" if is_cleared else state]
        why.append(cause.explanation)
    why += catalogue.OUTCOMES.get(records.outcome, ())

    first_call = next((entry.awaited or entry.call for entry in blamed.waiting), None)
    library = calls.library_of(first_call, blamed.groups)
    title = cause.title or (catalogue.CLEARED_TITLES if is_cleared else catalogue.TITLES)[state]
    title = sentences.inflect(title, len(ranks))
    title = title.format(ranks=ranks_phrase(ranks), group=calls.group_noun(library))
    is_python = any(entry.call.source for entry in blamed.waiting)
    child = missing[0].child if missing else None
    fixes = cause.fixes_for(library, "python" if is_python else "")
    fixes = child.deadlock.fixes if child and child.deadlock else fixes
    return Advice(title, tuple(why), fixes, (), cause.no_help)


def _nodes(blamed: Blame, missing: list[MissingRanks]) -> tuple[WaitNode, ...]:
    """Return the wait graph for drawing, with the ranks that are in one place merged."""
    guilty = {rank for entry in missing for rank in entry.ranks}
    cycle = blamed.verdict.cycle[:_MAX_IN_CYCLE]
    parts = [
        (tuple(same), calls.shown(entry.call).name, entry.call.where)
        for entry in blamed.waiting
        for same in group_by(entry.ranks, lambda r: (r in guilty, r in cycle and (r,))).values()
    ]
    waiting = {rank for ranks, _, _ in parts for rank in ranks}
    outside = [(m.ranks, m.state, m.where) for m in missing if waiting.isdisjoint(m.ranks)]
    parts = sorted([*outside, *parts], key=lambda part: part[0][0] not in guilty)[:_MAX_NODES]
    nodes = []
    for ranks, doing, where in parts:
        awaited = blamed.graph.awaited(ranks)
        targets = (at for at, (other, _, _) in enumerate(parts) if not awaited.isdisjoint(other))
        nodes.append(WaitNode(ranks, doing, where, ranks[0] in guilty, tuple(targets)))
    return tuple(nodes)


def _finding(records: Episode, history: History) -> Finding:
    blamed = blame.assign(records, history)
    has_waiter = blamed.waiting or blamed.verdict.missing or records.outcome == "cleared"
    if not has_waiter and (records.dumps or records.unranked):
        return idle.finding(records)
    missing = _missing_ranks(blamed, records, history)
    ranks = tuple(sorted(rank for entry in missing for rank in entry.ranks))
    waiting = list(_innocent(blamed, ranks))
    advice = _advice(blamed, waiting, missing, records)
    shown = [records.dumps[rank] for rank in ranks or records.dumps if rank in records.dumps]
    places = [(entry.where, entry.source) for entry in missing]
    places = places or [(entry.call.where, entry.call.source) for entry in waiting]
    where, source = next((place for place in places if place[0]), (None, None))
    stall = Stall(
        outcome=records.outcome,
        began=records.began,
        waited=records.waited,
        waiting=tuple(waiting),
        missing=tuple(missing),
        stacks=stacks.merged(shown),
        cycle=blamed.verdict.cycle,
        nodes=_nodes(blamed, missing),
    )
    is_slow_at_stop = records.outcome == "stopped" and {m.state for m in missing} == {"slow"}
    severity = "warning" if records.outcome == "cleared" or is_slow_at_stop else "error"
    heading = "stall", severity, advice.headline, advice
    return Finding(
        *heading, ranks, 1, where, stall=stall, line=source, comparison=blamed.comparison
    )


def _merge_repeats(findings: Iterable[Finding]) -> list[Finding]:
    """Report a repeated stall, such as a slow checkpoint, once, with its longest wait."""
    alike: dict[Hashable, list[Finding]] = {}
    for found in findings:
        waiting = found.stall.waiting[:1] if found.stall else ()
        key = (found.severity, found.ranks, *(entry.call.where for entry in waiting))
        alike.setdefault(key, []).append(found)
    return [
        max(same, key=lambda found: found.stall.waited if found.stall else 0)._replace(
            total=sum(found.total for found in same)
        )
        for same in alike.values()
    ]


def findings(
    stalls: Iterable[Episode], history: History, earlier: Iterable[Finding] = ()
) -> list[Finding]:
    """`earlier` holds the findings of previous stalls, to be merged with these."""
    return _merge_repeats([*earlier, *(_finding(records, history) for records in stalls)])
