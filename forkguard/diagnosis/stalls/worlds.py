"""Tells apart the jobs that share one run, such as a sweep's trials. Each has its own rank 0."""

from __future__ import annotations

from typing import Hashable, Iterator, Sequence

from forkguard.diagnosis.coverage import headers_of
from forkguard.diagnosis.grouping import group_by
from forkguard.records.dumps import Journal
from forkguard.records.reader import RecordFile


def _is_whole(files: Sequence[RecordFile]) -> bool:
    headers = headers_of(files)
    return len({header.rank for header in headers}) == len(headers) == headers[0].world_size


def _torch_worlds(files: Sequence[RecordFile]) -> Iterator[tuple[Hashable, list[RecordFile]]]:
    """Trials that meet through a file or a URL have no port, but each may have its own parent."""
    for port, members in group_by(files, lambda file: file.rendezvous_port).items():
        by_parent = group_by(
            members, lambda f: f.header and (f.header.identity[0], f.header.parent_pid)
        )
        if all(map(_is_whole, by_parent.values())):
            yield from (((port, parent), siblings) for parent, siblings in by_parent.items())
        else:
            yield port, members


def split(files: Sequence[RecordFile]) -> dict[Hashable, list[RecordFile]]:
    """A file that could be any world's, such as that of a rank that never joined, is in each."""
    by_job = group_by(files, lambda file: file.header and file.header.job)
    jobs = [job for job in by_job if job and any(f.journal for f in by_job[job])]
    shared = by_job.get(None, [])
    members = {job: [*shared, *by_job[job]] for job in jobs} if len(jobs) > 1 else {"": list(files)}
    worlds: dict[Hashable, list[RecordFile]] = {}
    for job, own in members.items():
        joined = dict(_torch_worlds([file for file in own if file.has_joined]))
        rest = [file for file in own if not file.has_joined]
        parts: dict[Hashable, list[RecordFile]] = {
            (job, key): [*rest, *part] for key, part in joined.items()
        }
        worlds.update(parts if len(parts) > 1 else {job: own})
    return worlds


def drop_others_stalls(journals: Sequence[Journal]) -> None:
    """Every world of a run dumps for a stall in any of them. These are one world's journals."""
    own: set[int | None] = {None, *(event.stall for one in journals for event in one.events)}
    dumps = (dump for journal in journals for dump in journal.dumps)
    own |= {d.stall for d in dumps if d.waiting and d.limit and d.waited >= d.limit}
    for journal in journals:
        journal.dumps = [dump for dump in journal.dumps if dump.stall in own]
