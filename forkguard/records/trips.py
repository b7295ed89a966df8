"""Parses the records of children that used something which their fork had left armed."""

from __future__ import annotations

from typing import NamedTuple

from forkguard.catalogue import advise
from forkguard.records import native_lines, sites
from forkguard.records.sites import ForkEvent, Frame, NativeFrame, Record, optional, required

_ACTIONS = {"cured": "renewed", "refused": "refused", "aborted": "aborted"}


class Trip(NamedTuple):
    fork: ForkEvent  # with the child's problem, advice, pid and time
    child: int  # identifies the child in the record that withdraws this one
    parent_pid: int
    runtime: str
    armed_at: Frame | None
    armed_time: float | None
    tripped_at: Frame | None
    source: str | None  # of tripped_at
    python_stack: tuple[Frame, ...]
    native_stack: tuple[NativeFrame, ...]
    has_timeout: bool  # The child's wait may end by itself.


def _native_stack(record: Record) -> tuple[NativeFrame, ...]:
    return tuple(map(sites.read_native_frame, required(record, "native_stack", list)))


def _line(record: Record, time: float) -> Frame | None:
    return sites.read_where(record) or native_lines.locate(_native_stack(record), time)


def read(record: Record) -> Trip:
    fork, armed = sites.read_fork_failure(record), required(record, "armed", dict)
    assessment, armed_at = fork.assessment, _line(armed, fork.time)
    if armed_at and not sites.read_where(armed):  # The shim cannot read a C program's lines.
        values = {**assessment.values, "armed": f"at {armed_at.file}:{armed_at.line}"}
        advice = advise(assessment.problem or "", assessment.conditions, values)
        assessment = assessment._replace(values=values, advice=advice)
    action = next((_ACTIONS[name] for name in _ACTIONS if name in assessment.conditions), "logged")
    armed_time = optional(armed, "started_us", int)
    return Trip(
        fork=fork._replace(assessment=assessment, action=action),
        child=required(record, "child", int),
        parent_pid=required(record["fork"], "pid", int),
        runtime=required(assessment.values, "runtime", str),
        armed_at=armed_at,
        armed_time=None if armed_time is None else armed_time / 1e6,
        tripped_at=_line(record, fork.time),
        source=sites.read_source(record),
        python_stack=tuple(map(sites.read_frame, required(record, "python_stack", list))),
        native_stack=_native_stack(record),
        has_timeout=required(record, "has_timeout", bool),
    )
