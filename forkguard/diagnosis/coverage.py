"""Which processes and ranks the records cover, and the report's notes on what is missing."""

from __future__ import annotations

from typing import Iterable, Sequence

from forkguard._util.ranks import MAX_WORLD_SIZE
from forkguard._util.text import counted, ranks_phrase, some_of
from forkguard.diagnosis.model import Coverage
from forkguard.records.reader import Header, RecordFile


def headers_of(files: Iterable[RecordFile]) -> list[Header]:
    return [file.header for file in files if file.header]


def ranks_of(files: Sequence[RecordFile]) -> set[int]:
    ranks = {header.rank for header in headers_of(files)}
    ranks |= {event.rank for file in files for event in file.events.values()}
    ranks |= {one.rank for file in files if file.journal for one in file.journal.watchers}
    return {rank for rank in ranks if rank is not None}


def _outer_launchers(headers: Iterable[Header]) -> set[str]:
    """Return the launchers whose tasks only started another one, as in `srun torchrun`."""
    sizes: dict[tuple[str, ...], int] = {}
    for header in headers:
        if header.launchers and header.world_size:
            sizes[header.launchers] = header.world_size

    def is_inside(inner: tuple[str, ...], outer: tuple[str, ...]) -> bool:
        # A script that copies its rank to RANK starts no new world.
        is_new_world = inner[0] != "torch" or sizes[inner] > sizes[outer]
        return is_new_world and outer[0] in inner[1:] and inner[0] not in outer

    return {outer[0] for outer in sizes if any(is_inside(inner, outer) for inner in sizes)}


def without_outer_tasks(files: Sequence[RecordFile]) -> list[RecordFile]:
    """Return the files whose rank, if they have one, is a rank of the innermost world."""
    outer = _outer_launchers(headers_of(files))
    renumbered = headers_of(file for file in files if file.is_renumbered)
    spawners = {process for header in renumbered for process in header.lineage}

    def is_outer(file: RecordFile) -> bool:
        header = file.header
        if not header or header.rank is None or file.is_renumbered:
            return False
        is_spawner = header.identity[:2] in spawners and not file.has_joined
        return is_spawner or bool(outer.intersection(header.launchers[:1]))

    return [file for file in files if not is_outer(file)]


def guarded_files(files: Sequence[RecordFile]) -> list[RecordFile]:
    """Return the files of guarded processes.

    A wrapper that execs an unguarded program does not count, because its file says nothing about
    the rank. A guarded program that the same process execs later does count.
    """
    replaced = {f.replaced_pid: f.header.time for f in files if f.replaced_pid and f.header}

    def is_guarded(file: RecordFile) -> bool:
        if not file.header:
            return bool(file.events)
        return file.header.time > replaced.get(file.header.identity[:2], -1)

    return [file for file in files if not file.unguarded and is_guarded(file)]


def coverage_of(files: Sequence[RecordFile]) -> Coverage:
    guarded = guarded_files(files)
    inner = without_outer_tasks(files)
    sizes = [header.world_size or 0 for header in headers_of(inner)]
    sizes += [one.world_size or 0 for f in inner if f.journal for one in f.journal.watchers]
    size = max(sizes + [file.world_size for file in inner], default=0)
    seen = ranks_of(list(set(guarded).intersection(inner)))
    return Coverage(
        processes=len({file.header.identity if file.header else file.name for file in guarded}),
        ranks_seen=tuple(sorted(seen)),
        ranks_unseen=tuple(rank for rank in range(min(size, MAX_WORLD_SIZE)) if rank not in seen),
        world_size=size or None,
        unguarded=tuple(sorted({file.unguarded for file in files if file.unguarded})),
        damaged_lines=sum(len(file.damaged_lines) for file in files),
        lost_dangers=sum(file.has_lost_danger for file in files),
        unlisted_forks=sum(file.unlisted_forks for file in files),
        files_past_limits=sum(file.is_past_limit for file in files),
    )


def _describe_unseen_ranks(coverage: Coverage) -> str | None:
    size = coverage.world_size or 0
    if size > MAX_WORLD_SIZE:  # Most likely a wrong variable, so do not list the ranks.
        return counted(size - sum(rank < size for rank in coverage.ranks_seen), "rank")
    return ranks_phrase(coverage.ranks_unseen) if coverage.ranks_unseen else None


def coverage_notes(files: Sequence[RecordFile], coverage: Coverage) -> list[str]:
    notes = [
        f"{item.program} {item.reason}, so its own forks were not seen"
        + (f": {item.cause}." if item.cause else ".")
        for item in coverage.unguarded
        if not item.is_helper
    ]
    if coverage.lost_dangers:
        notes.append(
            f"{counted(coverage.lost_dangers, 'process')} could not record a dangerous fork: "
            "the job's standard error has the diagnosis."
        )
    unseen = _describe_unseen_ranks(coverage)
    if unseen:
        notes.append(f"Nothing is known of {unseen}: unguarded, or recording elsewhere.")
    damaged = [f"{file.name} line {number}" for file in files for number in file.damaged_lines]
    if damaged:
        notes.append(
            f"Skipped {counted(len(damaged), 'damaged line')}, cut short by a kill or a full disk: "
            f"{some_of(damaged)}."
        )
    unread = [f"{file.name} ({file.obstacle})" for file in files if file.obstacle]
    if unread:
        notes.append(f"Could not read {counted(len(unread), 'record file')}: {some_of(unread)}.")
    return notes
