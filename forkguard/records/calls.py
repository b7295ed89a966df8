"""Parses a process's log of calls: see csrc/stalls/calls/."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping, NamedTuple, Sequence, Tuple, TypeVar

from forkguard.records import flight_recorder, native_lines, sites
from forkguard.records.sites import Frame, Record, optional, required

UNKNOWN_GROUP = 2  # as in csrc/stalls/calls/groups.h

_T = TypeVar("_T")
_Site = Tuple["Frame | None", "str | None"]
_ROW = {
    "name": str,
    "kind": str,
    "group": int,
    "number": int,
    "count": int,
    "type": str,
    "peer": int,
    "tag": int,
    "state": str,
}


class Call(NamedTuple):
    name: str
    # or start, shutdown, send, receive, lock, message; own-calls and gpu wait for earlier calls
    kind: str = "collective"
    group: int | None = None  # None means every rank
    number: int | None = None  # among the group's collectives, or the messages with this peer
    count: int | None = None  # type: ignore[assignment]  # only where all ranks must agree on it
    type: str | None = None
    peer: int | None = None  # a rank of the group: the other side, or a collective's root
    tag: int | None = None
    state: str | None = None  # enqueued, done or failed; unseen if its end cannot be seen
    where: Frame | None = None
    source: str | None = None
    label: str | None = None

    @property
    def is_message(self) -> bool:
        return self.kind in ("send", "receive", "message", "lock")

    @property
    def is_numbered(self) -> bool:
        """Whether every member of the group makes this call, with this number."""
        return bool(self.group and self.number) and not self.is_message


class Membership(NamedTuple):
    size: int
    rank: int
    calls: int
    name: str | None = None
    made_at: Frame | None = None


class Pace(NamedTuple):
    elapsed: float
    calls_in_slice: int
    waited: tuple[float, ...]  # in each slice


class Log(NamedTuple):
    calls: tuple[Call, ...] = ()  # the newest, and the oldest unfinished ones; oldest first
    groups: tuple[tuple[int, Membership], ...] = ()
    firsts: tuple[Call, ...] = ()  # the first collective of each line, type and group
    has_all_firsts: bool = False
    # Messages sent and received, by group and peer. None if the process has too many to list.
    channels: Mapping[tuple[int, int | None], tuple[int, int]] | None = None
    pace: Pace | None = None
    framework: str | None = None
    has_recorder: bool = False  # Calls from torch's C++ code are listed, with their ends.

    @property
    def last_finished(self) -> Call | None:
        return next((call for call in reversed(self.calls) if call.state == "done"), None)


# Thousands of ranks have the same stacks and calls, so keep one copy of each equal value.
intern: Callable[[_T], _T] = functools.lru_cache(maxsize=4096)(lambda value: value)


def listed(record: object, key: str) -> list[Any]:
    return optional(record, key, list) or []


def _site(record: object, time: float) -> _Site:
    caller = optional(record, "caller", dict)
    frames = [sites.read_native_frame(caller)] if caller else []
    return intern(
        (sites.read_where(record) or native_lines.locate(frames, time), sites.read_source(record))
    )


def read_call(record: Record, time: float) -> Call:
    """Read a call that is written as an object: a wait, or any call in a record of 0.1.0."""
    where, source = _site(record, time)
    fields: dict[str, Any] = {key: optional(record, key, kind) for key, kind in _ROW.items()}
    fields.update(name=required(record, "name", str), kind=required(record, "kind", str))
    return intern(Call(**fields, where=where, source=source, label=optional(record, "label", str)))


@functools.lru_cache(maxsize=1 << 16)
def _from_row(site: _Site, *row: object) -> Call:
    return read_call(dict(zip(_ROW, row)), 0)._replace(where=site[0], source=site[1])


class Reader:
    """Reads the parts of one record that refer to its list of sites."""

    def __init__(self, record: Record, time: float) -> None:
        self._record = record
        self._sites = dict(enumerate(_site(site, time) for site in listed(record, "sites")))
        self._time = time

    def rows(self, key: str) -> tuple[Call, ...]:
        nowhere, site_at = (None, None), self._sites.get
        try:
            rows = listed(self._record, key)
            return tuple([_from_row(site_at(row[9], nowhere), *row[:9]) for row in rows])
        except (TypeError, LookupError):
            raise ValueError(f"{key} has a damaged row") from None

    def _membership(self, record: Record) -> tuple[int, Membership]:
        size, rank, calls = (required(record, key, int) for key in ("size", "rank", "calls"))
        site = optional(record, "site", int)
        made_at = None if site is None else self._sites.get(site, (None, None))[0]
        name = optional(record, "name", str)
        return required(record, "id", int), Membership(size, rank, calls, name, made_at)

    def _channels(self) -> dict[tuple[int, int | None], tuple[int, int]] | None:
        channels = {}
        for row in listed(self._record, "channels"):
            fields = dict(zip("gpsr", row)) if isinstance(row, list) else {}
            key = required(fields, "g", int), optional(fields, "p", int)
            channels[key] = required(fields, "s", int), required(fields, "r", int)
        return channels if optional(self._record, "has_all_channels", bool) else None

    def _pace(self) -> Pace | None:
        pace = optional(self._record, "pace", dict)
        if not pace:
            return None
        waited = (required({"ms": ms}, "ms", int) / 1000 for ms in listed(pace, "waited_ms"))
        width = max(1, required(pace, "calls_in_slice", int))
        return Pace(required(pace, "elapsed_ms", int) / 1000, width, tuple(waited))

    def log(self) -> Log:
        record, groups = self._record, listed(self._record, "groups")
        # 0.1.0 lists only the last finished calls, the newest first.
        left = (read_call(call, self._time) for call in reversed(listed(record, "left")))
        calls: Sequence[Call] = (
            *(call._replace(state="done") for call in left),
            *self.rows("calls"),
        )
        firsts = self.rows("first_calls")
        inner = {required(group, "id", int) for group in groups if optional(group, "inner", bool)}
        recorded = self.rows("recorded_calls")
        if any(call.name.startswith("nccl:") for call in recorded):  # It has these calls too.
            calls = [call for call in calls if call.group not in inner]
            firsts = tuple(call for call in firsts if call.group not in inner)
        return Log(
            calls=intern(flight_recorder.merged(calls, recorded) if recorded else tuple(calls)),
            groups=tuple(map(self._membership, groups)),
            firsts=intern(firsts),
            has_all_firsts=bool(optional(record, "has_all_firsts", bool)),
            channels=self._channels(),
            pace=self._pace(),
            framework=optional(record, "framework", str),
            has_recorder="recorded_calls" in record,
        )
