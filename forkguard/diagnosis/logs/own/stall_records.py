"""Sorts the records in a log by the stall that they belong to.

Hosts that share no directory each have a bell of their own, and number their stalls apart. Only
the order of the log joins them: no two clocks are compared.
"""

from __future__ import annotations

from collections import Counter
from typing import Iterable, Iterator, NamedTuple, Sequence, Tuple

from forkguard.diagnosis.logs import pieces
from forkguard.diagnosis.logs.sightings import Sighting
from forkguard.diagnosis.stalls.blame import shown
from forkguard.diagnosis.stalls.episodes import Episode, episode_of
from forkguard.records.dumps import Author, Call, Dump, Event, Journal, Process, Thread
from forkguard.records.reader import NEWEST_FORMAT
from forkguard.records.sites import required

_MOST_UNORDERED = 64
_Ring = Tuple[str, int, int]  # the host that rang, its number, and which job of the log it was


class Entry(NamedTuple):
    """With neither a dump nor an event, it says that a rank has moved on."""

    file: str
    line: int
    process: tuple[str, int]
    dump: Dump | None = None
    event: Event | None = None
    ring: _Ring | None = None


class Told(NamedTuple):
    episode: Episode
    entries: Sequence[Entry]


def _entries(collector: pieces.Collector) -> Iterator[Entry]:
    for process, records in collector.by_process.items():
        journal = Journal()
        for printed in sorted(records, key=lambda printed: printed.line):
            record, entry = pieces.parsed(printed), Entry(printed.file, printed.line, process)
            try:
                if required(record, "format", int) > NEWEST_FORMAT:
                    raise ValueError("it needs a newer forkguard")
                journal.add(record)
            except ValueError:
                collector.unreadable += 1
                continue
            if journal.dumps:
                yield entry._replace(dump=journal.dumps.pop())
            elif journal.events:
                yield entry._replace(event=journal.events.pop())
            elif record["type"] == "resumed":
                yield entry


def _with_rings(entries: Sequence[Entry]) -> Iterator[Entry]:
    """A host on which no rank rang has heard another host's bell."""
    events = [entry.event for entry in entries if entry.event and entry.event.kind != "ended"]
    ringers = {(event.author.host, event.stall) for event in events}
    hosts = {event.stall: event.author.host for event in events}
    jobs: dict[tuple[str, int], int] = {}
    for entry in entries:
        said = entry.dump or entry.event
        if not said or said.stall is None:
            yield entry
            continue
        bell = said.author.host, said.stall
        if entry.event and entry.event.kind == "began":
            jobs[bell], hosts[said.stall] = jobs.get(bell, -1) + 1, said.author.host
        if bell not in ringers:
            bell = hosts.get(said.stall, said.author.host), said.stall
        yield entry._replace(ring=(*bell, jobs.get(bell, 0)))


def _sketch(word: Sighting, rank: int, known: Author | None) -> Dump:
    """What a rank's plain words tell, where its data lines are lost."""
    values = dict(word.values)
    host, pid = values.get("host", "?"), int(values.get("pid", 0))
    author = known or Author(host, pid, rank, None, True, 0.0)
    if word.kind == "rank-waits":
        return Dump(
            author, waiting=Call(word.detail, where=word.where), waited=int(values["waited"])
        )
    main = Thread(pid, "?", "?", 1, word.where, None, (), (), None, None)
    process = Process(author.pid, None, "?", "?", False, None, "its data lines are lost", (main,))
    return Dump(author, activity=word.detail, process=process)


def _stand_ins(
    entries: Sequence[Entry], words: Iterable[Sighting], collector: pieces.Collector
) -> Iterator[Entry]:
    """Data lines follow each word of a rank's. If none follows its last, they are lost."""
    authors = (entry.dump or entry.event for entry in entries)
    by_rank = {said.author.rank: said.author for said in authors if said}
    rings = {entry.process: entry.ring for entry in entries if entry.ring}
    calls = (entry.dump.waiting for entry in entries if entry.dump and entry.dump.waiting)
    alike = {(call.name, call.where and call.where.line): call for call in calls}
    for word in sorted(words, key=lambda word: word.last_line):
        author = by_rank.get(word.rank)
        if word.rank is None or (author and collector.last_lines[author[:2]] >= word.last_line):
            continue
        entry = Entry(word.quote.file, word.last_line, author[:2] if author else ("", word.rank))
        if word.kind in ("rank-waits", "rank-absent"):
            dump = _sketch(word, word.rank, author)
            call = dump.waiting and alike.get((word.detail, word.where and word.where.line))
            yield entry._replace(dump=dump._replace(waiting=call or dump.waiting))
        elif word.kind == "rank-resumed":
            yield entry
        else:
            author = author or Author("?", 0, word.rank, None, True, 0.0)
            event = Event(author, 0, word.kind[len("rank-") :], 0.0, None, ())
            yield entry._replace(event=event, ring=rings.get(entry.process))


def _told(entries: Sequence[Entry]) -> Told:
    dumps = [entry.dump for entry in entries if entry.dump]
    # The stall's time comes from the first, which should be a rank that waits.
    dumps.sort(key=lambda dump: (not dump.waiting, not dump.author.time))
    if not any(dump.author.world_size for dump in dumps):
        size = max((dump.author.rank or 0 for dump in dumps), default=0) + 1
        dumps = [dump._replace(author=dump.author._replace(world_size=size)) for dump in dumps]
    episode = episode_of(dumps, [entry.event for entry in entries if entry.event])
    return Told(episode._replace(began=max(episode.began, 0.0)), entries)


def _is_clearing(entry: Entry) -> bool:
    return entry.event is not None and entry.event.kind == "cleared"


def _unresolved(entries: Sequence[Entry]) -> Iterator[Told]:
    """Each rank's last word counts, unless it was of a stall that cleared."""
    cleared = {entry.ring: entry for entry in entries if _is_clearing(entry)}
    last_clearing = {entry.file: entry.line for entry in cleared.values()}
    last: dict[tuple[str, int], Entry] = {}
    for entry in entries:
        # A rank may enter a call, and say so, just before it withdraws its hint.
        earlier = last.get(entry.process)
        if entry.dump or not (entry.event or (earlier and earlier.dump and earlier.dump.waiting)):
            last[entry.process] = entry

    def holds(entry: Entry) -> bool:
        if entry.ring:
            return entry.ring not in cleared
        is_sketch = entry.dump and entry.dump.limit is None
        return not is_sketch or entry.line > last_clearing.get(entry.file, 0)

    by_rank: dict[int | None, Entry] = {}
    for entry in sorted(
        last.values(), key=lambda e: (bool(e.dump and e.dump.author.takes_part), e.line)
    ):
        if entry.dump and holds(entry):
            by_rank[entry.dump.author.rank] = entry
    current = list(by_rank.values())
    rings = {entry.ring for entry in current}
    if any(rings) or any(entry.dump and entry.dump.waiting for entry in current):
        events = [e for e in entries if e.event and e.ring in rings and not _is_clearing(e)]
        yield _told([*current, *events])


def _overlapping(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Group the rings that cleared, each group with the hints that held while it lasted."""
    ends = {
        entry.ring: at for at, entry in enumerate(entries) if entry.ring and _is_clearing(entry)
    }
    groups: dict[_Ring, list[Entry]] = {}
    hints: dict[tuple[str, int], Entry] = {}
    group: list[Entry] = []
    end = -1
    for at, entry in enumerate(entries):
        if entry.ring and entry.ring in ends:
            if entry.ring not in groups:
                if at > end:
                    yield from [group] if group else []
                    group = list(hints.values())
                groups[entry.ring], end = group, max(end, ends[entry.ring])
            groups[entry.ring].append(entry)
        elif entry.dump and not entry.ring:
            hints[entry.process] = entry
            group += [entry] if at < end else []
        elif not entry.event:
            hints.pop(entry.process, None)
    yield from [group] if group else []


def _calls_made(entry: Entry) -> int:
    return sum(member.calls for _, member in entry.dump.groups) if entry.dump else 0


def _in_one_call(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Files have no order between them, so the call that was waited in joins the cleared rings."""
    cleared = {entry.ring for entry in entries if _is_clearing(entry)}
    rings: dict[_Ring, list[Entry]] = {}
    for entry in entries:
        if entry.ring and entry.ring in cleared:
            rings.setdefault(entry.ring, []).append(entry)
    groups: dict[tuple[Call | None, int], list[Entry]] = {}
    turns: Counter[tuple[Call | None, str]] = Counter()
    for (host, _, _), own in rings.items():
        waits = (entry.dump.waiting for entry in own if entry.dump and entry.dump.waiting)
        call = next((shown(wait)._replace(peer=None) for wait in waits), None)
        turns[call, host] += 1
        groups.setdefault((call, turns[call, host]), []).extend(own)

    hints = [entry for entry in entries if entry.dump and not entry.ring]
    for group in list(groups.values())[-_MOST_UNORDERED:]:
        reached, heard = max(map(_calls_made, group)), {entry.process for entry in group}
        nearest_last = sorted(hints, key=lambda hint: -abs(reached - _calls_made(hint)))
        unheard = {hint.process: hint for hint in nearest_last if hint.process not in heard}
        yield [*group, *unheard.values()]


def stalls(collector: pieces.Collector, words: Iterable[Sighting]) -> Iterator[Told]:
    entries = sorted(_entries(collector), key=lambda entry: entry[:2])
    entries = list(_with_rings(entries))
    entries = sorted(
        [*entries, *_stand_ins(entries, words, collector)], key=lambda entry: entry[:2]
    )
    has_order = len({entry.file for entry in entries}) == 1
    for group in _overlapping(entries) if has_order else _in_one_call(entries):
        yield _told([entry for entry in group if not entry.event or entry.event.kind != "ended"])
    yield from _unresolved(entries)
