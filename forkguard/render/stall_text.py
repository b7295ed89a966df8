"""Stalls and merged stacks for a terminal. Without -v they fit a screen, however large the job."""

from __future__ import annotations

import os
import re
from typing import Iterator, Sequence

from forkguard._util import repository
from forkguard._util.text import counted, ranks_phrase
from forkguard.catalogue.threads import DEADLOCK
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls.model import Snapshot, Stack, Stall
from forkguard.render import symbols
from forkguard.render.layout import advice_lines, frame_text, join, labelled, place_text

_STACKS_IN_FINDING, _STACKS_IN_SNAPSHOT = 3, 12
_INNER_FRAMES, _OUTER_FRAMES, _NATIVE_FRAMES, _SOURCE_FRAMES = 2, 2, 5, 8
_INTERPRETER_CALL_FRAMES = re.compile(
    r"cfunction_|method_vectorcall|_?Py(?:Object|Vectorcall|CFunction)_|(?:_ZZ?N8)?pybind11"
)
_OWN_HOOKS = "/forkguard/_job/collectives/"


def whose(stack: Stack) -> str:
    host, pid = stack.processes[0]
    is_one = len(stack.processes) == 1
    who = f"{stack.program} {pid}" if is_one else f"{len(stack.processes):,} x {stack.program}"
    if stack.role == "rank":
        who = ranks_phrase(stack.ranks) + (f" ({host}, pid {pid})" if is_one else "")
    elif stack.ranks:
        who += f", {'child' if is_one else 'children'} of {ranks_phrase(stack.ranks)}"
    if stack.thread:
        who += f", {counted(stack.threads, 'thread')} like {stack.thread!r}"
    return who


def _python_lines(stack: Stack) -> list[str]:
    """Return the innermost frames, then the user's frame and its callers."""
    frames = [frame for frame in stack.python_stack if _OWN_HOOKS not in frame.file]
    own = frames.index(stack.where) if stack.where in frames else 0
    kept = sorted({*range(min(own, _INNER_FRAMES)), *range(own, own + 1 + _OUTER_FRAMES)})
    lines: list[str] = []
    for position in (position for position in kept if position < len(frames)):
        gap = " ..." if position + 1 < len(frames) and position + 1 not in kept else ""
        source = stack.source if frames[position] == stack.where else None
        frame = frames[position]
        if frame != stack.where:
            frame = frame._replace(file=repository.installed_name(frame.file) or frame.file)
        lines.append(place_text(frame, source) + gap)
    return lines


def _native_line(stack: Stack) -> list[str]:
    names: list[str] = []
    for frame in stack.native_stack:
        name = symbols.function_of(frame) or os.path.basename(frame.library)
        if name.startswith(("_PyEval", "PyEval")):  # From here on, the Python stack says more.
            break
        if name not in names[-1:] and not _INTERPRETER_CALL_FRAMES.match(name):
            names.append(name)
    if len(names) > _NATIVE_FRAMES:
        names[2 : 2 - _NATIVE_FRAMES] = ["..."]
    return [" < ".join(names)] if names else []


def _stack(stack: Stack, verbose: bool, with_cause: bool) -> Iterator[str]:
    yield f"{whose(stack)}: {stack.doing}"
    if stack.source_stack:
        frames = stack.source_stack if verbose else stack.source_stack[:_SOURCE_FRAMES]
        yield from labelled("source", [frame_text(frame) for frame in frames])
    elif stack.where and stack.where not in stack.python_stack:
        yield from labelled("at", [place_text(stack.where, stack.source)])
    if verbose:
        yield from labelled("python", [frame_text(frame) for frame in stack.python_stack])
        yield from labelled("native", [symbols.describe(frame) for frame in stack.native_stack])
    else:
        yield from labelled("python", _python_lines(stack))
        yield from labelled("native", _native_line(stack))
    if stack.deadlock and with_cause:
        yield from labelled("cause", [f"{stack.deadlock.headline} ({DEADLOCK})"])
        yield from labelled("why", stack.deadlock.why)
        yield from labelled("fix", stack.deadlock.fixes[:1])
    if stack.obstacle and not stack.python_stack:
        yield from labelled("no stack", [stack.obstacle])


def _is_helper(stack: Stack) -> bool:
    """Whether it is a library's thread, with no line of the user's."""
    is_users = stack.where and not repository.installed_name(stack.where.file)
    return bool(stack.thread) and not is_users


def _stacks(
    stacks: Sequence[Stack], max_shown: int, verbose: bool, *, with_causes: bool = False
) -> Iterator[str]:
    shown = stacks if verbose else [s for s in stacks if not _is_helper(s)][:max_shown]
    for stack in shown:
        yield from _stack(stack, verbose, with_causes)
    if len(shown) < len(stacks):
        yield f"-v shows {counted(len(stacks) - len(shown), 'more stack')}."


def heading(finding: Finding) -> str:
    """`forkguard explain` reads the tag and the words after it, so the title can be reworded."""
    times = [f"{finding.total:,} times"] if finding.total > 1 else []
    tag = [finding.problem, *([ranks_phrase(finding.ranks)] if finding.ranks else []), *times]
    stall = finding.stall
    facts = {stall.outcome, *(entry.state for entry in stall.missing)} if stall else ()
    words = "".join(f", {word}" for word in ("dead", "exited-early", "ended") if word in facts)
    return f"{finding.severity}: {finding.title} ({'; '.join(tag)}){words}"


def finding_lines(
    finding: Finding, *, verbose: bool = False, with_stacks: bool = True
) -> Iterator[str]:
    """For a stall, or another finding about the ranks' calls."""
    yield heading(finding)
    if finding.where:
        yield from labelled("at", [place_text(finding.where, finding.source)])
    yield from advice_lines(finding.advice)
    if with_stacks and finding.stall:
        yield from stack_lines(finding.stall, verbose=verbose)


def stack_lines(stall: Stall, *, verbose: bool) -> Iterator[str]:
    return (f"  {line}" for line in _stacks(stall.stacks, _STACKS_IN_FINDING, verbose))


def live_report(finding: Finding, *, verbose: bool) -> str:
    """Render a finding for the job's standard error, while the job runs."""
    stall = finding.stall
    assert stall
    if stall.outcome == "cleared":
        return join([f"forkguard: {heading(finding)}"])
    return join(f"forkguard: {line}" for line in finding_lines(finding, verbose=verbose))


def render(snapshot: Snapshot, *, verbose: bool) -> str:
    processes = {process for stack in snapshot.stacks for process in stack.processes}
    ranks = ""
    if snapshot.ranks:
        world = f" of {snapshot.world_size:,}" if snapshot.world_size else ""
        ranks = f" ({ranks_phrase(snapshot.ranks)}{world})"
    return join(
        [
            f"{counted(len(processes), 'process')}{ranks}, recorded in {snapshot.directory}",
            "",
            *_stacks(snapshot.stacks, _STACKS_IN_SNAPSHOT, verbose, with_causes=True),
            *(f"note: {note}" for note in snapshot.notes),
        ]
    )
