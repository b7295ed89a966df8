"""What the plugin prints."""

from __future__ import annotations

import os
import shlex
from itertools import takewhile
from typing import Collection, Iterator, Mapping, Sequence

from forkguard._util.text import counted, printable, short_path, some_of
from forkguard.config.settings import Settings
from forkguard.diagnosis.model import Finding, Fork, Report
from forkguard.records.sites import ForkEvent, Frame
from forkguard.render import report_text, symbols
from forkguard.render.layout import advice_lines, frame_text, join, labelled

_NO_TEST = "no finished test: a conftest file, a hook, or a worker that crashed"


def key(finding: Finding) -> str:
    """Identify a finding in both a test's report and the session's, as a string for xdist."""
    return ascii((finding.problem, finding.where or (finding.fork and finding.fork.first.through)))


def header(chosen: Settings) -> str:
    files = {"profile": chosen.assume, "baseline": chosen.baseline}
    parts = [f"{name} {short_path(value)}" for name, value in files.items() if value]
    return printable(", ".join([f"forkguard: mode {chosen.mode}", *parts]))


def _is_pytest_frame(frame: Frame) -> bool:
    return "/_pytest/" in frame.file or "/pluggy/" in frame.file


def _stack(fork: Fork, is_repeat: bool) -> Iterator[str]:
    stack = fork.first.python_stack
    inner = stack.index(fork.where) + 1 if fork.where in stack else 0
    callers = takewhile(lambda frame: not _is_pytest_frame(frame), stack[inner:])
    frames = [*stack[:inner], *(() if is_repeat and inner else callers)]
    lines = [frame_text(frame) for frame in frames if not frame.file.startswith("<frozen import")]
    if is_repeat:
        lines.append("(This line forked earlier. Its callers are recorded only the first time.)")
    yield from labelled("stack", lines)
    if not fork.where:
        yield from labelled("native", [symbols.describe(f) for f in fork.first.native_stack])


def _failure(finding: Finding, fork: Fork, is_repeat: bool) -> Iterator[str]:
    first = fork.first
    yield report_text.heading(finding, fork)
    yield from labelled("at", [report_text.blamed_line(fork)])
    yield from report_text.child_line(finding)
    yield from labelled("through", [first.through])
    if first.pid != os.getpid():
        yield from labelled("in", [f"a process that pytest started: pid {first.pid}"])
    yield from advice_lines(finding.advice)
    yield from _stack(fork, is_repeat)


def failure(findings: Sequence[Finding], repeats: Sequence[ForkEvent]) -> str:
    texts = [
        join(_failure(finding, finding.fork, finding.fork.first in repeats))
        for finding in findings
        if finding.fork
    ]
    return "\n".join(texts).rstrip("\n")


def _summary(report: Report, tests_by_finding: Mapping[str, Collection[str]]) -> Iterator[str]:
    for finding in report.findings:
        if finding.accepted:
            yield report_text.accepted_line(finding)
        elif finding.fork:
            tests = list(tests_by_finding.get(key(finding), ()))
            yield report_text.heading(finding, finding.fork)
            yield from labelled("at", [report_text.blamed_line(finding.fork)])
            yield from labelled("by", [some_of(tests) or _NO_TEST])
            if not tests:  # No test failure has shown the details.
                yield from advice_lines(finding.advice)
                yield from _stack(finding.fork, is_repeat=False)
        else:
            yield f"{finding.severity}: {finding.title} ({finding.problem})"
    yield from report_text.notes(report)
    yield report_text.conclusion(report)
    yield f"Full report: forkguard report {shlex.quote(report.directory)}"


def summary(report: Report, tests_by_finding: Mapping[str, Collection[str]]) -> str:
    return join(_summary(report, tests_by_finding))


def session_failure(failing: Sequence[Finding], is_inconclusive: bool) -> str | None:
    """Say why the session fails: pytest's last line counts only tests, and may be green."""
    if failing:
        return f"forkguard fails this session: {counted(len(failing), 'finding')}."
    return "forkguard fails this session: its forks were not checked." if is_inconclusive else None
