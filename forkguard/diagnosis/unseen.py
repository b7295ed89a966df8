"""Tells when the job itself ran out of the shim's sight, and not just one of its tools.

Healthy jobs start tools with a clean environment all the time, and that must pass a gate."""

from __future__ import annotations

import os
from typing import Sequence

from forkguard._util.text import ranks_phrase, some_of
from forkguard.diagnosis.coverage import LAUNCHERS, guarded_files, headers_of
from forkguard.diagnosis.model import Coverage
from forkguard.records.reader import RecordFile


def _rank(file: RecordFile) -> int | None:
    return file.header.rank if file.header else None


def _program(file: RecordFile) -> str:
    return os.path.basename(file.header.program) if file.header else ""


def _launchers(files: Sequence[RecordFile]) -> list[str]:
    """Among a script's other commands, `mpirun --version` is no launch."""
    programs = {file: _program(file) for file in files if file.header}
    is_alone = LAUNCHERS.issuperset(programs.values())
    has_lost_child = any(file.unguarded and file.suspicion.has_rank for file in files)
    return sorted(
        {
            program
            for file, program in programs.items()
            if program in LAUNCHERS and not file.unguarded
            if file.events or is_alone or has_lost_child
        }
    )


def _is_world_incomplete(files: Sequence[RecordFile], coverage: Coverage) -> bool:
    """Only a launcher's own word on the size counts: scripts set WORLD_SIZE for other ends too."""
    told = [h for h in headers_of(files) if h.world_size and h.launchers[:1] != ("torch",)]
    size = max((header.world_size or 0 for header in told), default=0)
    return not coverage.ranks_seen or any(rank < size for rank in coverage.ranks_unseen[:1])


def _without_mere_wrappers(files: Sequence[RecordFile]) -> list[RecordFile]:
    """Return the notes on unguarded programs, but for those that started a guarded job, as a static
    `uv` does, or an inner `forkguard run`."""
    notes = [file for file in files if file.unguarded]
    began: dict[tuple[str, int | None], float] = {}  # the latest job at or below each process
    for file in guarded_files(files) if notes else ():
        header = file.header
        if header and (header.is_python or file.has_job_library or _program(file) in LAUNCHERS):
            host, own, _ = header.identity
            for pid in (own, header.parent_pid, *(pid for pid, _ in header.ancestors)):
                began[host, pid] = max(header.time, began.get((host, pid), 0))

    def is_wrapper(note: RecordFile) -> bool:
        if not (note.header and note.unguarded):
            return False
        can_tell = note.suspicion.is_by_exec or not note.unguarded.cause
        return can_tell and began.get(note.header.identity[:2], 0) > note.header.time

    return [note for note in notes if not is_wrapper(note)]


def _unguarded_parts_of_job(files: Sequence[RecordFile], coverage: Coverage) -> list[RecordFile]:
    guarded = guarded_files(files)
    with_library = {_rank(file) for file in guarded if file.has_job_library}
    with_python = {_rank(file) for file in guarded if file.header and file.header.is_python}
    are_ranks_complete = bool(coverage.ranks_seen) and not coverage.ranks_unseen
    # A Python that runs alone often sets RANK for itself, and its children then look like ranks.
    launchers = {name for header in headers_of(files) for name in header.launchers}
    is_rank_pretended = launchers == {"torch"} and None in with_python

    def is_part_of_job(note: RecordFile) -> bool:
        (kind, is_rank, has_rank, _), rank = note.suspicion, _rank(note)
        is_like_rank = kind == "python" and has_rank
        if kind == "launcher" and not is_rank:
            # What a static program starts is guarded, whatever its words are.
            is_static = note.unguarded and note.unguarded.reason == "is statically linked"
            return not is_static and rank not in with_library
        if rank is None and is_rank:  # It may be a tool that was given a rank's variables.
            return not are_ranks_complete or kind != "tool"
        if rank is None:
            return kind == "python" and not (with_library or with_python or coverage.ranks_seen)
        if is_rank_pretended and not is_like_rank:
            return False
        # Else a rank's script started it: is anything that we saw there more like the job?
        return is_rank or (rank not in with_library and (rank not in with_python or is_like_rank))

    return list(filter(is_part_of_job, _without_mere_wrappers(files)))


def _causes(notes: Sequence[RecordFile]) -> str:
    """A rank's script runs small tools too. They are named only if nothing is more like the job."""
    likely = [note for note in notes if note.suspicion.is_rank or note.suspicion.kind != "tool"]
    items = (note.unguarded for note in likely or notes if note.unguarded)
    return some_of(list(dict.fromkeys(i.cause or f"{i.program} {i.reason}" for i in items)))


def _lost_with_user(files: Sequence[RecordFile]) -> str | None:
    if not any(file.name.endswith(".moved") and file.run for file in files):
        return None
    return "A process changed its user, and the records that it kept afterwards are not here."


def unseen_job(files: Sequence[RecordFile], coverage: Coverage) -> str | None:
    """Return what shows that the job, or some of its ranks, ran unguarded."""
    notes, launchers = _unguarded_parts_of_job(files, coverage), _launchers(files)
    lost = {rank for rank in map(_rank, notes) if rank is not None}
    was_launched = any(
        note.suspicion.is_rank or note.suspicion.kind == "launcher" for note in notes
    )
    if not (notes or (launchers and _is_world_incomplete(files, coverage))):
        return _lost_with_user(files)

    if notes and not (lost or launchers or was_launched):
        what = "The job's Python ran unguarded"
    elif not set(coverage.ranks_seen) - lost:
        what = "A launcher ran, but no rank was seen"
    elif lost:
        what = f"A launcher ran, but {ranks_phrase(lost)} went unseen"
    elif coverage.ranks_unseen:
        share = f"{len(coverage.ranks_seen):,} of {coverage.world_size:,} ranks"
        seen = f"{ranks_phrase(coverage.ranks_seen)}: {share}"
        what = f"A launcher ran, but not every rank was seen ({seen})"
    else:
        what = "A launcher ran, and some of its ranks went unseen"
    why = _causes(notes) or (
        f"{launchers[0]} did not pass LD_PRELOAD on, a rank did not start, "
        "or its host does not share the records' directory"
    )
    return f"{what}: {why}."
