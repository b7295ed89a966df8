"""Groups the records in a log by the stall that they belong to.

Hosts that share no directory each announce and number their own stalls. Their records are joined
by the order of the log and by the call that was waited in, so their clocks may differ.
"""

from __future__ import annotations

from collections import Counter
from typing import Iterator, NamedTuple, Sequence, Tuple

from forkguard.diagnosis.calls.wording import shown
from forkguard.diagnosis.logs.matches import Match, Matches
from forkguard.diagnosis.logs.own import messages
from forkguard.diagnosis.logs.own.data_lines import DataLines
from forkguard.diagnosis.stalls.episodes import Episode, episode_of
from forkguard.records.calls import Call
from forkguard.records.dumps import Author, Dump, Event, Journal, Process, ProcessKey, Thread
from forkguard.records.runs.layout import RECORD_FORMAT
from forkguard.records.sites import required

_MAX_CLEARED = 64
_StallId = Tuple[str, int, int]  # the host that announced it, its number there, and which job


class Entry(NamedTuple):
    """One record. With neither a dump nor an event, it says that a rank has resumed.

    A dump that belongs to no stall is a hint: a rank that makes no calls says where it is.
    """

    file: str
    line: int
    process: ProcessKey
    dump: Dump | None = None
    event: Event | None = None
    stall: _StallId | None = None

    @property
    def waiting(self) -> Call | None:
        return self.dump.waiting if self.dump else None

    @property
    def is_clearing(self) -> bool:
        return self.event is not None and self.event.kind == "cleared"


def _entries(data: DataLines) -> Iterator[Entry]:
    for process, records in data.by_process.items():
        journal = Journal()
        for printed in sorted(records, key=lambda printed: printed.line):
            record, entry = printed.parse(), Entry(printed.file, printed.line, process)
            try:
                if required(record, "format", int) > RECORD_FORMAT:
                    raise ValueError("it needs a newer forkguard")
                journal.add(record)
            except ValueError:
                data.unreadable += 1
                continue
            journal.dumps += [journal.idle.popitem()[1]] if journal.idle else []
            if journal.dumps:
                yield entry._replace(dump=journal.dumps.pop())
            elif journal.events:
                yield entry._replace(event=journal.events.pop())
            elif record["type"] == "resumed":
                yield entry


def _with_stall_ids(entries: Sequence[Entry]) -> Iterator[Entry]:
    """If no rank of a host announced the stall, it shares a directory with the host that did."""
    events = [entry.event for entry in entries if entry.event and entry.event.kind != "ended"]
    announced = {(event.author.host, event.stall) for event in events}
    hosts = {event.stall: event.author.host for event in events}
    jobs: dict[tuple[str, int], int] = {}
    for entry in entries:
        record = entry.dump or entry.event
        if not record or record.stall is None:
            yield entry
            continue
        key = record.author.host, record.stall
        if entry.event and entry.event.kind == "began":
            jobs[key], hosts[record.stall] = jobs.get(key, -1) + 1, record.author.host
        if key not in announced:
            key = hosts.get(record.stall, record.author.host), record.stall
        yield entry._replace(stall=(*key, jobs.get(key, 0)))


def _from_tags(entries: Sequence[Entry], matches: Matches, data: DataLines) -> Iterator[Entry]:
    """Data lines follow each message of a rank. Where they are lost, use the tag and the place."""
    records = (entry.dump or entry.event for entry in entries)
    authors = {record.author.rank: record.author for record in records if record}
    stalls = {entry.process: entry.stall for entry in entries if entry.stall}
    last_other = {match.rank: match.last_line for match in matches.of(messages.RANK_OTHER)}
    found = matches.of(messages.RANK_STALL, messages.RANK_HINT)
    calls = {_line(m): Call("a call", where=m.where) for m in found if "waiting" in m.conditions}
    calls.update((_line(entry.waiting), entry.waiting) for entry in entries if entry.waiting)
    for match in found:
        author, is_hint = authors.get(match.rank), match.kind is messages.RANK_HINT
        outcome = match.conditions & {"cleared", "ended"}
        has_data = author and any(
            data.last_lines.get((author.process, kind), 0) >= match.last_line
            for kind in (["stall"] if outcome else ["dump", "resumed"])
        )
        has_resumed = is_hint and last_other.get(match.rank, 0) > match.last_line
        if match.rank is None or has_data or has_resumed:
            continue
        host, pid = (match.detail or "? 0").rsplit(" ", 1)
        entry = Entry(
            match.quote.file, match.last_line, author.process if author else ("", match.rank, None)
        )
        author = author or Author(host, int(pid), match.rank, None, True, 0.0)
        if outcome:
            event = Event(author, 0, min(outcome), 0.0, None, ())
            yield entry._replace(event=event, stall=stalls.get(entry.process))
        elif _line(match) in calls and not is_hint and "missing" not in match.conditions:
            yield entry._replace(dump=Dump(author, waiting=calls[_line(match)]))
        else:
            main = Thread(author.pid, "?", "?", 1, match.where, None, (), (), None, None)
            lost = "its data lines are lost"
            process = Process(author.pid, None, "?", "?", False, None, lost, (main,))
            yield entry._replace(dump=Dump(author, process=process))


def _line(item: Match | Call) -> tuple[int, str] | None:
    """Leaves out the file, whose path a message shortens."""
    return (item.where.line, item.where.function) if item.where else None


def _recorded_stall(entries: Sequence[Entry]) -> Episode:
    dumps = [entry.dump for entry in entries if entry.dump]
    # The stall's time comes from the first dump, which should be a waiting rank's.
    dumps.sort(key=lambda dump: (not dump.waiting, not dump.author.time))
    if not any(dump.author.world_size for dump in dumps):
        size = max((dump.author.rank or 0 for dump in dumps), default=0) + 1
        dumps = [dump._replace(author=dump.author._replace(world_size=size)) for dump in dumps]
    stall = episode_of(dumps, [entry.event for entry in entries if entry.event])
    return stall._replace(began=max(stall.began, 0.0))


def _open_stall(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Take each rank's last dump, unless that is from a stall that cleared."""
    cleared = {entry.stall: entry for entry in entries if entry.is_clearing}
    last_clearing = {entry.file: entry.line for entry in cleared.values()}
    last: dict[ProcessKey, Entry] = {}
    for entry in entries:
        # A rank can report a new wait just before it withdraws its hint.
        earlier = last.get(entry.process)
        if entry.dump or not (entry.event or (earlier and earlier.waiting)):
            last[entry.process] = entry

    def is_current(entry: Entry) -> bool:
        if entry.stall:
            return entry.stall not in cleared
        is_from_tag = entry.dump and entry.dump.limit is None
        return not is_from_tag or entry.line > last_clearing.get(entry.file, 0)

    # A wrapper script may have the same rank as the process that takes part, which then wins.
    ordered = sorted(
        last.values(), key=lambda e: (bool(e.dump and e.dump.author.takes_part), e.line)
    )
    current = [*{e.dump.author.rank: e for e in ordered if e.dump and is_current(e)}.values()]
    stalls = {entry.stall for entry in current}
    if any(stalls) or any(entry.waiting for entry in current):
        yield current + [e for e in entries if e.event and e.stall in stalls and not e.is_clearing]


def _calls_made(entry: Entry) -> int:
    return sum(member.calls for _, member in entry.dump.log.groups) if entry.dump else 0


def _cleared_stalls(entries: Sequence[Entry], data: DataLines) -> Iterator[list[Entry]]:
    """Join the hosts' stalls in one call. A rank with no dump in one gets its nearest hint."""
    by_id: dict[_StallId, list[Entry]] = {e.stall: [] for e in entries if e.stall and e.is_clearing}
    for entry in entries:
        if entry.stall in by_id and not (entry.event and entry.event.kind == "ended"):
            by_id[entry.stall].append(entry)
    groups: dict[tuple[Call | None, int], list[Entry]] = {}
    turns: Counter[tuple[Call | None, str]] = Counter()
    for (host, _, _), own in by_id.items():
        call = next((shown(e.waiting)._replace(peer=None) for e in own if e.waiting), None)
        turns[call, host] += 1
        groups.setdefault((call, turns[call, host]), []).extend(own)

    data.has_dropped |= len(groups) > _MAX_CLEARED
    hints = [entry for entry in entries if entry.dump and not entry.stall]
    for group in list(groups.values())[-_MAX_CLEARED:]:
        calls, present, end = max(map(_calls_made, group)), {e.process for e in group}, group[-1]
        # A hint that comes after the stall cleared is about something else.
        usable = (h for h in hints if h.file != end.file or h.line < end.line)
        nearest_last = sorted(usable, key=lambda hint: -abs(calls - _calls_made(hint)))
        yield [*group, *{h.process: h for h in nearest_last if h.process not in present}.values()]


def find(data: DataLines, matches: Matches) -> Iterator[tuple[Episode, list[Entry]]]:
    entries = list(_with_stall_ids(sorted(_entries(data), key=lambda entry: entry[:2])))
    entries = sorted([*entries, *_from_tags(entries, matches, data)], key=lambda entry: entry[:2])
    for group in (*_cleared_stalls(entries, data), *_open_stall(entries)):
        yield _recorded_stall(group), group
