"""Turns each stall into a finding."""

from __future__ import annotations

from typing import Hashable, Iterable, Iterator, NamedTuple

from forkguard._util.text import counted, duration, ranks_phrase, short_path, signal_name
from forkguard.catalogue import Advice
from forkguard.catalogue import stall as catalogue
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import blame, stacks, states
from forkguard.diagnosis.stalls.blame import Blame, Camp
from forkguard.diagnosis.stalls.episodes import Episode
from forkguard.diagnosis.stalls.model import Missing, Stall, Waiting
from forkguard.diagnosis.stalls.states import Absence, History
from forkguard.records.dumps import Call
from forkguard.records.sites import Frame

_LISTED = 3
_BY_URGENCY = ("dead", "exited-early", "stuck", "different", "slow", "unknown")


class _Party(NamedTuple):
    """Missing ranks with one story."""

    ranks: tuple[int, ...]
    first: Absence
    call: Call | None = None  # that they are in instead


def _at(where: Frame | None) -> str:
    return f" at {short_path(where.file)}:{where.line}" if where else ""


def _call(call: Call) -> str:
    label = f" ({call.label})" if call.label else ""
    return f"{call.name}{label}{_at(call.where)}"


def _in_number(text: str, ranks: tuple[int, ...]) -> str:
    """Choose between the forms in "[is|are]"."""
    first, *rest = text.split("[")
    for part in rest:
        forms, _, after = part.partition("]")
        first += forms.split("|")[len(ranks) != 1] + after
    return first


def _sentence(wording: str, ranks: tuple[int, ...], **values: str) -> str:
    text = _in_number(wording, ranks).format(ranks=ranks_phrase(ranks), **values)
    return text[0].upper() + text[1:]


def _astray(camp: Camp, verdict: Blame, episode: Episode, history: History) -> Iterator[_Party]:
    restarted = [rank for rank in camp.ranks if rank in history.restarts]
    if restarted:
        yield _Party(
            tuple(restarted), states.of_restart(restarted[0], history.restarts[restarted[0]])
        )
    ranks = tuple(rank for rank in camp.ranks if rank not in history.restarts)
    if not ranks:
        return
    call, left = camp.call, episode.dumps[ranks[0]].left
    last = blame.shown(left[0]) if left else None
    if call.kind == "shutdown":
        shown = call if call.where or not last else last
        first = Absence(ranks[0], "exited-early", "shutting-down", shown.where, shown.source, last)
    else:
        others = (other.call for other in (*verdict.waiting, *verdict.astray) if other is not camp)
        other = next(others, call)
        cause = "different-collective"
        if call.kind == other.kind == "message":
            cause = "message-cycle"
        elif call.group != other.group and call.group and other.group:
            cause = "different-communicator"
        elif call.name == other.name and call.number != other.number:
            call = call._replace(label=f"the group's collective number {call.number}")
        state = cause if cause.startswith("different") else "different-collective"
        first = Absence(ranks[0], state, cause, call.where, call.source)
    yield _Party(ranks, first, call)


def _parties(verdict: Blame, episode: Episode, history: History) -> list[_Party]:
    alike: dict[Hashable, list[Absence]] = {}
    for rank in verdict.absent:
        found = states.absence(
            rank, episode.dumps.get(rank), history, is_cleared=episode.outcome == "cleared"
        )
        alike.setdefault((found.state, found.cause, found.where), []).append(found)
    parties = [_Party(tuple(found.rank for found in same), same[0]) for same in alike.values()]
    parties += [
        party for camp in verdict.astray for party in _astray(camp, verdict, episode, history)
    ]

    def urgency(party: _Party) -> int:
        return next(at for at, name in enumerate(_BY_URGENCY) if party.first.state.startswith(name))

    return sorted(parties, key=lambda party: (urgency(party), len(party.ranks), party.ranks))


def _values(party: _Party, episode: Episode) -> dict[str, str]:
    first, dump = party.first, episode.dumps.get(party.first.rank)
    child, death = first.child, first.death
    values = {
        "at": _at(first.where),
        "doing": stacks.doing(dump.main) if dump and dump.main else "blocked",
        "call": _call(party.call) if party.call else "",
        "last_call": _call(blame.shown(first.last_call)) if first.last_call else "",
        "status": str(first.status),
        "problem": first.fork.problem or "" if first.fork else "",
    }
    if child:
        values["child"] = f"worker {child.pid}" if child.is_forked else f"{child.name} {child.pid}"
        values["child_at"] = _at(child.threads[0].where)
        values["child_doing"] = stacks.doing(child.threads[0])
        values["forked_at"] = child.forked_at or ""
    if death:
        values["child"] = f"worker {death.pid}"
        values["signal"] = signal_name(death.signal)
        values["forked_at"] = death.forked_at or ""
    return values


def _story(party: _Party, episode: Episode) -> Iterator[str]:
    values = _values(party, episode)
    cause = catalogue.CAUSES[party.first.cause]
    yield _sentence(cause.story, party.ranks, **values)
    for name, wording in catalogue.DETAILS.items():
        if values.get(name) and name in cause.details:
            yield _sentence(wording, party.ranks, **values)


def _waits(verdict: Blame, episode: Episode) -> Iterator[str]:
    wording = catalogue.WAITED if episode.outcome == "cleared" else catalogue.WAITS
    for camp in verdict.waiting[:_LISTED]:
        is_first = camp is verdict.waiting[0]
        own_wait = max(episode.dumps[rank].waited for rank in camp.ranks)
        seconds = duration(episode.waited if is_first else own_wait)
        yield _sentence(wording, camp.ranks, call=_call(camp.call), seconds=seconds)
    rest = sum(len(camp.ranks) for camp in verdict.waiting[_LISTED:])
    if rest:
        yield f"Other calls hold {counted(rest, 'more rank')}."


def _advice(verdict: Blame, parties: list[_Party], episode: Episode) -> Advice:
    why = list(_waits(verdict, episode))
    why += [line for party in parties[:_LISTED] for line in _story(party, episode)]
    rest = [rank for party in parties[_LISTED:] for rank in party.ranks]
    if rest:
        why.append(f"Missing too, elsewhere: {ranks_phrase(rest)}.")
    if parties:
        cause, state = catalogue.CAUSES[parties[0].first.cause], parties[0].first.state
        ranks = tuple(r for party in parties if party.first.state == state for r in party.ranks)
    else:
        is_cleared = episode.outcome == "cleared"
        is_start = any(camp.call.kind == "start" for camp in verdict.waiting)
        state = "brief" if is_cleared else "all-starting" if is_start else "all-present"
        state = state if verdict.knows_members else "members-unknown"
        cause, ranks = catalogue.CAUSES["unplaced" if is_cleared else state], ()
        why.append(cause.story)
    titles = catalogue.CLEARED_TITLES if episode.outcome == "cleared" else catalogue.TITLES
    title = _in_number(titles[state], ranks).format(ranks=ranks_phrase(ranks))
    why += catalogue.OUTCOMES.get(episode.outcome, ())
    return Advice(title, tuple(why), cause.fixes, (), cause.no_help)


def _finding(episode: Episode, history: History) -> Finding:
    verdict = blame.assign(episode)
    parties = _parties(verdict, episode, history)
    advice = _advice(verdict, parties, episode)
    ranks = tuple(sorted(rank for party in parties for rank in party.ranks))
    shown = [episode.dumps[rank] for rank in ranks or episode.dumps if rank in episode.dumps]
    places = [(party.first.where, party.first.source) for party in parties]
    places = places or [(camp.call.where, camp.call.source) for camp in verdict.waiting]
    where, source = next((place for place in places if place[0]), (None, None))
    stall = Stall(
        outcome=episode.outcome,
        began=episode.began,
        waited=episode.waited,
        source=source,
        waiting=tuple(
            Waiting(camp.ranks, camp.call.name, camp.call.label, camp.call.where)
            for camp in verdict.waiting
        ),
        missing=tuple(
            Missing(party.ranks, party.first.state, party.first.cause, party.first.where)
            for party in parties
        ),
        stacks=stacks.merged(shown),
    )
    severity = "warning" if episode.outcome == "cleared" else "error"
    return Finding("stall", severity, advice.headline, advice, ranks, 1, where, stall=stall)


def _gathered(findings: Iterable[Finding]) -> list[Finding]:
    """A checkpoint that is slow every time makes one finding, that of its longest wait."""
    alike: dict[Hashable, list[Finding]] = {}
    for found in findings:
        calls = found.stall.waiting[:1] if found.stall else ()
        key = (found.severity, found.ranks, *(call.where for call in calls))
        alike.setdefault(key, []).append(found)
    return [
        max(same, key=lambda found: found.stall.waited if found.stall else 0)._replace(
            total=sum(found.total for found in same)
        )
        for same in alike.values()
    ]


def findings(
    episodes: Iterable[Episode], history: History, earlier: Iterable[Finding] = ()
) -> list[Finding]:
    """`earlier` is what an earlier call made of other episodes."""
    return _gathered([*earlier, *(_finding(episode, history) for episode in episodes)])
