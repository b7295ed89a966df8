"""How each rank of a run's last launch ended, and each child, from its records and its parent's."""

from __future__ import annotations

import signal
from typing import Iterator, NamedTuple, Sequence

from forkguard._util import processes
from forkguard.diagnosis.coverage import guarded_files, without_outer_tasks
from forkguard.diagnosis.grouping import group_by
from forkguard.records.ends import End, Ends
from forkguard.records.reader import Header, RecordFile


class Process(NamedTuple):
    header: Header
    file: RecordFile  # of its last program, if it has called exec


class Fate(NamedTuple):
    rank: int | None  # None for a job without ranks
    main: Process  # the one that does the rank's work, which may be under a script
    end: End | None
    is_unrecorded: bool | None  # It is gone, and nobody recorded how. None: it may still run.


class Fates(NamedTuple):
    ranks: tuple[Fate, ...]
    job: End | None  # the command's, if `forkguard run` saw it fail
    is_at_time_limit: bool

    @property
    def has_failure(self) -> bool:
        failed = (fate.is_unrecorded or (fate.end and fate.end.has_failed) for fate in self.ranks)
        return bool(self.job) or any(failed)


class FailedChild(NamedTuple):
    rank: int | None  # its parent's
    pid: int
    signal: int | None
    status: int | None
    forked_at: str | None


class Children(NamedTuple):
    """The processes that guarded ones reaped. One that was told to stop has not failed."""

    ended_well: int
    failed: tuple[FailedChild, ...]


def children_of(files: Sequence[RecordFile]) -> Children:
    failed = (
        FailedChild(
            file.header.rank, end.pid, end.signal or None, end.status or None, end.forked_at
        )
        for file in files
        for end in file.ends.children
        if file.header and not end.stopped
    )
    return Children(sum(file.ends.children_ended_well for file in files), tuple(failed))


def _processes(files: Sequence[RecordFile]) -> list[Process]:
    """The oldest first."""
    started = [Process(file.header, file) for file in files if file.header]
    started.sort(key=lambda process: process.header.time)
    return list({(p.header.identity, p.header.rank): p for p in started}.values())


def _key(process: Process, pid: int | None = None) -> tuple[str, int]:
    host, own, _ = process.header.identity
    return host, own if pid is None else pid


def _last_launch(started: Sequence[Process]) -> list[Process]:
    """Go back through the ranks' first processes until a rank occurs twice, as after a restart."""
    firsts = {_key(process): process for process in started if process.header.is_rank}
    launch: dict[int | None, Process] = {}
    for process in reversed([p for p in started if p.header.is_rank]):
        header = process.header
        above = (firsts[key] for key in header.lineage & firsts.keys() if key != _key(process))
        if any(ancestor.header.rank == header.rank for ancestor in above):
            continue  # the program under a rank's script, or a worker that has called install()
        size = next(iter(launch.values()), process).header.world_size
        if header.rank in launch or header.world_size != size:
            break
        launch[header.rank] = process
    return list(launch.values())


class _Ends:
    def __init__(self, files: Sequence[RecordFile]) -> None:
        self._reaped: dict[tuple[str, int], list[End]] = {}
        self._stops: dict[tuple[str, int], float] = {}
        for file in files:
            host = file.header.identity[0] if file.header else ""
            for end in file.ends.children:
                self._reaped.setdefault((host, end.pid), []).append(end)
            self._stops.update(((host, pid), time) for pid, time in file.ends.stops.items())

    def of(self, process: Process) -> End | None:
        """The parent's word goes first: a process can still crash after its exit handlers."""
        own, key, since = process.file.ends.own, _key(process), process.header.time
        reaped = min((end for end in self._reaped.get(key, ()) if end.time >= since), default=None)
        if reaped:
            return reaped._replace(time=own.time, is_chosen=own.is_chosen) if own else reaped
        stopped = self._stops.get(key, 0)
        if stopped < since:
            return own
        return (own or End(stopped, key[1], signal.SIGTERM))._replace(stopped=stopped)


def _main_process(first: Process, members: Sequence[Process], ends: _Ends) -> Process:
    """Look under a script for the last program that joined the job, or that failed as it did."""
    if first.file.has_job_library:
        return first
    later = [p for p in members if p.header.time >= first.header.time and not p.header.is_forked]
    joined = {_key(process): process for process in later if process.file.has_job_library}
    outermost = [p for p in joined.values() if _key(p, p.header.parent_pid) not in joined]
    if outermost or first.header.is_python:
        return outermost[-1] if outermost else first
    last = next((process for process in reversed(later) if process.header.is_python), first)
    has_failed = (end and end.has_failed for end in (ends.of(last), ends.of(first)))
    return last if all(has_failed) else first


def _is_gone(first: Process, main: Process) -> bool | None:
    """None if its pid means nothing here."""
    host, pid, start = main.header.identity
    if not (processes.is_here(host) and first.header.pid_namespace == processes.pid_namespace()):
        return None
    return not processes.is_alive(pid, start)


def _fates(started: Sequence[Process], ends: _Ends, job: End | None) -> Iterator[Fate]:
    launch = _last_launch(started)
    by_rank = group_by(started, lambda process: (process.header.identity[0], process.header.rank))
    for first in launch or started[:1]:
        rank = first.header.rank if launch else None
        main = _main_process(first, by_rank[first.header.identity[0], first.header.rank], ends)
        outer = ends.of(first) or (job if first is started[0] else None)
        end = ends.of(main) or outer
        if end and outer and outer.stopped and not end.stopped:
            end = end._replace(stopped=outer.stopped)
        # Only these write a record as they exit: see csrc/hooks/exit.c.
        would_record = launch and (main.header.is_python or main.file.has_job_library)
        is_open = would_record and not (end or main.file.ends.has_left)
        yield Fate(rank, main, end, _is_gone(first, main) if is_open else False)


def end_of_command(files: Sequence[RecordFile]) -> End | None:
    """For a run without `forkguard run`: the end of the batch script that all else came from."""
    started = _processes(guarded_files(files))
    if not started or started[0].header.is_rank:
        return None
    end = _Ends(files).of(started[0])
    return end if end and end.time >= started[-1].header.time else None


def fates_of(files: Sequence[RecordFile]) -> Fates:
    started = _processes(guarded_files(without_outer_tasks(files)))
    ends = (file.ends for file in files if file.ends.job)
    last = max(ends, key=lambda one: one.job or (), default=Ends())
    job = last.job
    if job and not job.has_failed:
        # The command has dealt with any failure of its ranks, unless it only submitted them.
        started = [p for p in started if p.header.time > job.time and p.header.rank is not None]
        job = None
    fates = Fates(tuple(_fates(started, _Ends(files), job)), job, last.is_at_time_limit)
    if not fates.has_failure:
        return fates
    # After a failure, a rank on another host is most likely gone too.
    ranks = (fate._replace(is_unrecorded=fate.is_unrecorded is not False) for fate in fates.ranks)
    return fates._replace(ranks=tuple(ranks))
