"""Turns each stall into a finding."""

from __future__ import annotations

import re
from typing import Hashable, Iterable, Iterator

from forkguard._util.text import counted, duration, ranks_phrase, short_path, signal_name
from forkguard.catalogue import Advice
from forkguard.catalogue import stall as catalogue
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import blame, stacks, states
from forkguard.diagnosis.stalls.blame import Blame, RanksInCall
from forkguard.diagnosis.stalls.episodes import Episode
from forkguard.diagnosis.stalls.model import Stall
from forkguard.diagnosis.stalls.states import History, MissingRanks
from forkguard.records.dumps import Call
from forkguard.records.sites import Frame

_MAX_LISTED = 3
_BY_URGENCY = ("dead", "exited-early", "stuck", "different", "slow", "unknown")


def _at(where: Frame | None) -> str:
    return f" at {short_path(where.file)}:{where.line}" if where else ""


def _call(call: Call) -> str:
    label = f" ({call.label})" if call.label else ""
    return f"{call.name}{label}{_at(call.where)}"


def _inflect(text: str, ranks: tuple[int, ...]) -> str:
    """Choose the singular or the plural in each "[is|are]"."""
    return re.sub(r"\[(.*?)\|(.*?)\]", r"\1" if len(ranks) == 1 else r"\2", text)


def _sentence(wording: str, ranks: tuple[int, ...], **values: str) -> str:
    text = _inflect(wording, ranks).format(ranks=ranks_phrase(ranks), **values)
    return text if wording == catalogue.DETAILS["deadlock"] else text[0].upper() + text[1:]


def _of_mismatch(entry: RanksInCall, blamed: Blame, records: Episode) -> MissingRanks:
    call, ranks = entry
    if call.kind == "shutdown":
        last = next(map(blame.shown, records.dumps[ranks[0]].left), None)
        at = call if call.where or not last else last
        found = MissingRanks(ranks, "exited-early", "shutting-down", at.where, at.source, last)
        return found._replace(call=call)
    others = (each for each in (*blamed.waiting, *blamed.mismatched) if ranks[0] not in each.ranks)
    other = next(others, entry).call
    state = cause = "different-collective"
    if call.kind == other.kind == "message":
        cause = "message-cycle"
    elif call.group != other.group and call.group and other.group:
        state = cause = "different-communicator"
    elif call.name == other.name and call.number != other.number:
        call = call._replace(label=f"the group's collective number {call.number}")
    return MissingRanks(ranks, state, cause, call.where, call.source, call=call)


def _missing_ranks(blamed: Blame, records: Episode, history: History) -> list[MissingRanks]:
    """Return them with the most urgent first."""
    # A restarted rank is in another call because of the restart, so that is its cause.
    restarted = [r for entry in blamed.mismatched for r in entry.ranks if r in history.restarts]
    is_cleared = records.outcome == "cleared"
    found = (
        states.of_rank(rank, records.dumps.get(rank), history, is_cleared=is_cleared)
        for rank in (*blamed.missing, *restarted)
    )
    alike = group_by(found, lambda entry: (entry.state, entry.cause, entry.where))
    missing = [same[0]._replace(ranks=tuple(m.ranks[0] for m in same)) for same in alike.values()]
    for entry in blamed.mismatched:
        ranks = tuple(rank for rank in entry.ranks if rank not in history.restarts)
        if ranks:
            missing.append(_of_mismatch(entry._replace(ranks=ranks), blamed, records))

    def urgency(entry: MissingRanks) -> int:
        return next(at for at, name in enumerate(_BY_URGENCY) if entry.state.startswith(name))

    return sorted(missing, key=lambda entry: (urgency(entry), len(entry.ranks), entry.ranks))


def _placeholders(entry: MissingRanks, records: Episode) -> dict[str, str]:
    dump, child, death = records.dumps.get(entry.ranks[0]), entry.child, entry.death
    values = {
        "at": _at(entry.where),
        "doing": stacks.doing(dump.main) if dump and dump.main else "blocked",
        "call": _call(entry.call) if entry.call else "",
        "last_call": _call(blame.shown(entry.last_call)) if entry.last_call else "",
        "quiet": duration(dump.quiet) if dump else "",
        "status": str(entry.status),
        "problem": entry.fork.problem or "" if entry.fork else "",
    }
    if child:
        values["child"] = f"worker {child.pid}" if child.is_forked else f"{child.name} {child.pid}"
        values["child_at"] = _at(child.threads[0].where)
        values["child_doing"] = stacks.doing(child.threads[0])
        values["forked_at"] = child.forked_at or ""
        values["deadlock"] = " ".join(child.deadlock.why) if child.deadlock else ""
    if death:
        values["child"] = f"worker {death.pid}"
        values["signal"] = signal_name(death.signal)
        values["forked_at"] = death.forked_at or ""
    return values


def _explanation(entry: MissingRanks, records: Episode) -> Iterator[str]:
    values = _placeholders(entry, records)
    cause = catalogue.CAUSES[entry.cause]
    yield _sentence(cause.explanation, entry.ranks, **values)
    for name, wording in catalogue.DETAILS.items():
        if values.get(name) and name in cause.details:
            yield _sentence(wording, entry.ranks, **values)


def _waits(blamed: Blame, records: Episode) -> Iterator[str]:
    wording = catalogue.WAITED if records.outcome == "cleared" else catalogue.WAITS
    for entry in blamed.waiting[:_MAX_LISTED]:
        is_first = entry is blamed.waiting[0]
        own_wait = max(records.dumps[rank].waited for rank in entry.ranks)
        seconds = records.waited if is_first else own_wait  # 0 if the log lacks it
        length = f", for {duration(seconds)}" if seconds else ""
        yield _sentence(wording, entry.ranks, call=_call(entry.call), length=length)
    rest = sum(len(entry.ranks) for entry in blamed.waiting[_MAX_LISTED:])
    if rest:
        yield f"Waiting in other calls: {counted(rest, 'more rank')}."


def _advice(blamed: Blame, missing: list[MissingRanks], records: Episode) -> Advice:
    why = list(_waits(blamed, records))
    why += [line for entry in missing[:_MAX_LISTED] for line in _explanation(entry, records)]
    rest = [rank for entry in missing[_MAX_LISTED:] for rank in entry.ranks]
    if rest:
        why.append(f"Also missing, at other lines: {ranks_phrase(rest)}.")
    if missing:
        cause, state = catalogue.CAUSES[missing[0].cause], missing[0].state
        ranks = tuple(r for entry in missing if entry.state == state for r in entry.ranks)
    else:
        is_cleared = records.outcome == "cleared"
        is_start = any(entry.call.kind == "start" for entry in blamed.waiting)
        state = "brief" if is_cleared else "all-starting" if is_start else "all-present"
        state = state if blamed.knows_members else "members-unknown"
        cause, ranks = catalogue.CAUSES["unplaced" if is_cleared else state], ()
        why.append(cause.explanation)
    titles = catalogue.CLEARED_TITLES if records.outcome == "cleared" else catalogue.TITLES
    title = _inflect(titles[state], ranks).format(ranks=ranks_phrase(ranks))
    why += catalogue.OUTCOMES.get(records.outcome, ())
    child = missing[0].child if missing else None
    fixes = child.deadlock.fixes if child and child.deadlock else cause.fixes
    return Advice(title, tuple(why), fixes, (), cause.no_help)


def _finding(records: Episode, history: History) -> Finding:
    blamed = blame.assign(records)
    missing = _missing_ranks(blamed, records, history)
    advice = _advice(blamed, missing, records)
    ranks = tuple(sorted(rank for entry in missing for rank in entry.ranks))
    shown = [records.dumps[rank] for rank in ranks or records.dumps if rank in records.dumps]
    places = [(entry.where, entry.source) for entry in missing]
    places = places or [(entry.call.where, entry.call.source) for entry in blamed.waiting]
    where, source = next((place for place in places if place[0]), (None, None))
    stall = Stall(
        outcome=records.outcome,
        began=records.began,
        waited=records.waited,
        source=source,
        waiting=blamed.waiting,
        missing=tuple(missing),
        stacks=stacks.merged(shown),
    )
    severity = "warning" if records.outcome == "cleared" else "error"
    return Finding("stall", severity, advice.headline, advice, ranks, 1, where, stall=stall)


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
