"""Merges the equal stacks of many processes."""

from __future__ import annotations

from typing import Hashable, Iterable, Iterator, Sequence

from forkguard._util.text import signal_name
from forkguard.diagnosis.calls.wording import shown
from forkguard.diagnosis.stalls.model import Stack
from forkguard.records.dumps import Dump, Process, Thread
from forkguard.records.sites import Frame

_WAITS = {
    "child": "waiting for a child",
    "lock": "waiting on a lock",
    "shared-lock": "waiting on a lock",
    "sleep": "sleeping",
    "read": "waiting for input",
    "write": "waiting to write",
    "poll": "waiting for input",
}
_STATES = {"R": "running", "D": "waiting for a disk or a device", "T": "stopped", "t": "stopped"}


def doing(thread: Thread) -> str:
    return _STATES.get(thread.state) or _WAITS.get(thread.wait or "", "blocked")


def is_in_job_code(python_stack: Sequence[Frame], where: Frame | None) -> bool:
    """Whether a worker is in the job's own code, rather than waiting for its next task."""
    for frame in python_stack:
        if frame == where:
            return True
        if frame.function == "_bootstrap":
            break
    return False


def _without_threads(process: Process) -> str:
    if process.wait_status is None:
        return process.obstacle or "ending"
    number = process.wait_status & 0x7F
    return f"killed by {signal_name(number)}" if number else "ended, and not yet reaped"


def _merge_key(thread: Thread) -> Hashable:
    """Ignore the frames inside an MPI call: each polling rank is sampled at a different one."""
    if thread.python_stack:
        return thread.python_stack
    frames = thread.native_stack
    calls = [at for at, frame in enumerate(frames) if "MPI_" in (frame.symbol or "")[:5]]
    return frames[calls[-1] + 1 :] if calls else frames


def _stacks_of(dump: Dump) -> Iterator[tuple[Hashable, Stack]]:
    rank = dump.author.rank
    for process in (*filter(None, [dump.process]), *dump.children):
        is_child = process is not dump.process
        base = Stack(
            ranks=() if rank is None else (rank,),
            processes=((dump.author.host, process.pid),),
            role="child" if is_child else "other" if rank is None else "rank",
            program=process.name,
            thread=None,
            threads=1,
            doing=_without_threads(process),
        )
        if process.state == "Z" or not process.threads:
            yield base[2:], base
            continue
        first = process.threads[0] if is_child else dump.main
        for position, thread in enumerate(
            sorted(process.threads, key=lambda one: one is not first)
        ):
            deadlock = None if position else process.deadlock
            waiting = None if is_child or position else dump.waiting
            is_waiting = waiting and (waiting.where == thread.where or not thread.where)
            stack = base._replace(
                thread=thread.name if position else None,
                threads=thread.alike,
                doing=f"in {shown(waiting).name}" if waiting and is_waiting else doing(thread),
                where=thread.where,
                source=thread.source,
                python_stack=thread.python_stack,
                native_stack=thread.native_stack,
                obstacle=process.obstacle,
                deadlock=deadlock,
                source_stack=thread.source_stack,
            )
            yield (stack.role, stack.program, position > 0, _merge_key(thread)), stack


def _is_spare(stack: Stack) -> bool:
    """Whether it is a worker that waits for its next task."""
    return stack.role == "child" and not is_in_job_code(stack.python_stack, stack.where)


def merged(dumps: Iterable[Dump]) -> tuple[Stack, ...]:
    """Ranks come before their children, main threads before the rest, and rare stacks first."""
    alike: dict[Hashable, list[Stack]] = {}
    for dump in dumps:
        for key, stack in _stacks_of(dump):
            alike.setdefault(key, []).append(stack)
    stacks = [
        max(same, key=lambda stack: bool(stack.native_stack))._replace(
            ranks=tuple(sorted({rank for stack in same for rank in stack.ranks})),
            processes=tuple(dict.fromkeys(stack.processes[0] for stack in same)),
            threads=sum(stack.threads for stack in same),
        )
        for same in alike.values()
    ]
    roles = ("rank", "child", "other")
    stacks.sort(
        key=lambda s: (bool(s.thread), roles.index(s.role), _is_spare(s), len(s.processes), s.ranks)
    )
    return tuple(stacks)
