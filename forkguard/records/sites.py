"""The types that describe a fork, and their parsers. The Python API and the reports share them."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, TypeVar

from forkguard._util.masking.source import elided
from forkguard.catalogue import Advice, advise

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


class Assessment(NamedTuple):
    """What a fork would do."""

    verdict: str
    problem: str | None
    advice: Advice
    fabric: Record  # libraries, handlers and devices, as in the record schema
    conditions: tuple[str, ...]  # the catalogue's conditions that hold, which select the advice
    values: Mapping[str, str]  # for the placeholders in the advice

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

    @property
    def verdict(self) -> str:
        return self.assessment.verdict

    @property
    def problem(self) -> str | None:
        return self.assessment.problem

    @property
    def is_cured(self) -> bool:
        return self.action in ("spawned", "skipped", "served")


def required(record: object, key: str, kind: type[_T]) -> _T:
    """Return a record's field, or raise ValueError: records may be damaged or edited."""
    value = record.get(key) if isinstance(record, dict) else None
    if not isinstance(value, kind) or (kind is int and not 0 <= value < 2**63):  # type: ignore[operator]
        raise ValueError(f"{key} is missing or not of type {kind.__name__}")
    return value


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


def read_assessment(record: Record) -> Assessment:
    problem = optional(record, "problem", str)
    conditions = tuple(required(record, "conditions", list))
    raw_values = required(record, "values", dict)
    values = {name: required(raw_values, name, str) for name in raw_values}
    verdict, fabric = required(record, "verdict", str), required(record, "fabric", dict)
    if not _is_valid_json(fabric):
        raise ValueError("fabric is nested too deeply, or holds an infinite number")
    advice = advise(problem or "", conditions, values)
    return Assessment(verdict, problem, advice, fabric, conditions, values)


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
    )


def read_fork_failure(record: Record) -> ForkEvent:
    """Read a `mishap` record as the fork that failed, with the failure's problem and advice."""
    own = ("problem", "conditions", "values", "pid", "time_us")
    return read_event({**required(record, "fork", dict), **{key: record.get(key) for key in own}})
