"""The types that describe a fork, and their parsers. The Python API and the reports share them."""

from __future__ import annotations

import sys
from typing import Any, Mapping, NamedTuple, TypeVar

from forkguard._util.masking.source import elided
from forkguard.catalogue import Advice, advise
from forkguard.catalogue.threads import MAY_HANG

Record = Mapping[str, Any]
_T = TypeVar("_T")
_MAX_DEPTH = 16
_LONGEST_PATH = 4096  # PATH_MAX: the shim writes no longer path


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


class NativeFrame(NamedTuple):
    library: str
    symbol: str | None
    offset: int


class LostThreads(NamedTuple):
    """Threads that one runtime started at one line, and that a forked child does not get."""

    runtime: str
    count: int  # type: ignore[assignment]  # 0 for CUDA, which a child cannot use in any case
    target: str | None  # the function that a Python thread of the job's own runs
    where: Frame | None
    time: float | None  # None if they were not seen to start
    is_python: bool


class Assessment(NamedTuple):
    """What a fork would do."""

    verdict: str
    problem: str | None
    advice: Advice
    fabric: Record  # libraries, handlers and devices, as in the record schema
    conditions: tuple[str, ...]  # the catalogue's conditions that hold, which select the advice
    values: Mapping[str, str]  # for the placeholders in the advice
    lost_threads: tuple[LostThreads, ...] = ()

    @property
    def fabric_verdict(self) -> str:
        """The verdict if the child uses nothing that has lost threads."""
        return "safe" if self.verdict == MAY_HANG else self.verdict

    @property
    def evidence(self) -> tuple[str, ...]:
        return self.advice.why

    @property
    def fixes(self) -> tuple[str, ...]:
        return self.advice.all_fixes

    @property
    def no_help(self) -> tuple[str, ...]:
        return self.advice.no_help


class ForkEvent(NamedTuple):
    """The forks that one process made from one place, with one outcome."""

    where: Frame | None
    action: str
    count: int  # type: ignore[assignment]  # Hides tuple.count.
    assessment: Assessment
    rank: int | None  # None outside a launcher; 0 is a real rank.
    host: str
    pid: int
    time: float  # of the first one, in seconds since 1970
    source: str | None
    through: str
    python_stack: tuple[Frame, ...]  # innermost first
    native_stack: tuple[NativeFrame, ...]
    count_is_exact: bool = True  # False if later forks may not have been recorded yet.
    worker: str | None = None  # Ray's task or actor, as "ray::load"

    @property
    def verdict(self) -> str:
        return self.assessment.verdict

    @property
    def problem(self) -> str | None:
        return self.assessment.problem

    @property
    def is_cured(self) -> bool:
        return self.action in ("spawned", "skipped", "served", "renewed")


def required(record: object, key: str, kind: type[_T]) -> _T:
    """Return a record's field, or raise ValueError: records may be damaged or edited."""
    value = record.get(key) if isinstance(record, dict) else None
    if not isinstance(value, kind) or (kind is int and not 0 <= value < 2**63):  # type: ignore[operator]
        raise ValueError(f"{key} is missing or not of type {kind.__name__}")
    # Thousands of ranks have the same names and paths.
    return sys.intern(value) if kind is str else value  # type: ignore[call-overload]


def optional(record: object, key: str, kind: type[_T]) -> _T | None:
    if isinstance(record, dict) and record.get(key) is None:
        return None
    return required(record, key, kind)


def read_frame(record: object) -> Frame:
    file = required(record, "file", str)
    if len(file) > _LONGEST_PATH:
        raise ValueError("file is too long for a path")
    return Frame(file, required(record, "line", int), required(record, "function", str))


def read_source(record: object) -> str | None:
    """Elide the line again, because older records have its literals and comment."""
    source = optional(record, "source", str)
    return source and elided(source)


def read_native_frame(record: object) -> NativeFrame:
    return NativeFrame(
        optional(record, "library", str) or "?",
        optional(record, "symbol", str),
        required(record, "offset", int),
    )


def _is_valid_json(value: object, depth: int = 0) -> bool:
    """Whether an unchecked value is safe to dump again: no NaN, infinity or deep nesting."""
    if isinstance(value, (dict, list)):
        inner = value.values() if isinstance(value, dict) else value
        return depth < _MAX_DEPTH and all(
            type(each) is str or _is_valid_json(each, depth + 1) for each in inner
        )
    return not isinstance(value, float) or value - value == 0  # Neither NaN nor infinite.


def read_facts(record: object) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return the conditions and the values that select and fill in the catalogue's lines."""
    values = required(record, "values", dict)
    conditions = tuple(required(record, "conditions", list))
    return conditions, {name: required(values, name, str) for name in values}


def read_where(record: object) -> Frame | None:
    where = optional(record, "where", dict)
    return read_frame(where) if where else None


def _read_lost_threads(record: object) -> LostThreads:
    started = optional(record, "started_us", int)
    return LostThreads(
        runtime=required(read_facts(record)[1], "runtime", str),
        count=required(record, "count", int),
        target=optional(record, "target", str),
        where=read_where(record),
        time=None if started is None else started / 1e6,
        is_python=required(record, "python", bool),
    )


def read_assessment(record: Record) -> Assessment:
    problem = optional(record, "problem", str)
    conditions, values = read_facts(record)
    lost = optional(record, "lost_threads", list) or ()
    verdict, fabric = required(record, "verdict", str), required(record, "fabric", dict)
    if not _is_valid_json(fabric):
        raise ValueError("fabric is nested too deeply, or holds an infinite number")
    advice = advise(problem or "", conditions, values)
    if verdict == MAY_HANG and not problem:
        lines = (line for each in lost for line in advise(MAY_HANG, *read_facts(each)).why)
        advice = advice._replace(why=tuple(dict.fromkeys(lines)))
    lost_threads = tuple(map(_read_lost_threads, lost))
    return Assessment(verdict, problem, advice, fabric, conditions, values, lost_threads)


def read_event(record: Record) -> ForkEvent:
    where = optional(record, "where", dict)
    # When a process's table of sites is full, one overflow site counts all further lines.
    # Its `where` is only the first of them, so do not show it.
    has_location = where is not None and not record.get("overflow")
    return ForkEvent(
        where=read_frame(where) if has_location else None,
        action=required(record, "action", str),
        count=1,
        assessment=read_assessment(record),
        rank=optional(record, "rank", int),
        host=required(record, "host", str),
        pid=required(record, "pid", int),
        time=required(record, "time_us", int) / 1e6,
        source=read_source(record) if has_location else None,
        through="too many places to list"
        if record.get("overflow")
        else required(record, "through", str),
        python_stack=tuple(map(read_frame, required(record, "python_stack", list))),
        native_stack=tuple(map(read_native_frame, required(record, "native_stack", list))),
        worker=optional(record, "worker", str),
    )


def read_fork_failure(record: Record) -> ForkEvent:
    """Read a `mishap` or `trip` record as its fork, with the failure's problem and advice."""
    own = ("problem", "conditions", "values", "pid", "time_us")
    return read_event({**required(record, "fork", dict), **{key: record.get(key) for key in own}})
