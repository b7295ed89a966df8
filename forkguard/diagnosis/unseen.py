"""Detects that the job itself, and not just one of its tools, ran without the shim.

Healthy jobs often start tools with a clean environment, and that must not fail --fail-on.
A "note" here is a record file that describes one unguarded program.
"""

from __future__ import annotations

import os
from typing import Sequence

from forkguard._util.launchers import LAUNCHER_PROGRAMS
from forkguard._util.text import ranks_phrase, some_of
from forkguard.diagnosis.coverage import guarded_files, headers_of
from forkguard.diagnosis.model import Coverage
from forkguard.records.reader import RecordFile

# A value of a record's "reason". It is part of record format 1, so it is never reworded.
_STATIC_REASON = "is statically linked"


def _rank(file: RecordFile) -> int | None:
    return file.header.rank if file.header else None


def _program(file: RecordFile) -> str:
    return os.path.basename(file.header.program) if file.header else ""


def _launchers(files: Sequence[RecordFile]) -> list[str]:
    """Return the launchers that started ranks. A script's `mpirun --version` does not count."""
    programs = {file: _program(file) for file in files if file.header}
    is_alone = LAUNCHER_PROGRAMS.issuperset(programs.values())
    has_lost_child = any(file.unguarded and file.hints.has_rank for file in files)
    return sorted(
        {
            program
            for file, program in programs.items()
            if program in LAUNCHER_PROGRAMS and not file.unguarded
            if file.events or is_alone or has_lost_child
        }
    )


def _is_world_incomplete(files: Sequence[RecordFile], coverage: Coverage) -> bool:
    """Ignores a size from WORLD_SIZE alone, because scripts set that for other purposes too."""
    sized = [h for h in headers_of(files) if h.world_size and h.launchers[:1] != ("torch",)]
    size = max((header.world_size or 0 for header in sized), default=0)
    return not coverage.ranks_seen or any(rank < size for rank in coverage.ranks_unseen[:1])


def _notes_except_wrappers(files: Sequence[RecordFile]) -> list[RecordFile]:
    """Return the notes, except on programs that started a guarded job, as a static `uv` does."""
    notes = [file for file in files if file.unguarded]
    # For each host and pid, when the last job started in that process or in a descendant.
    job_starts: dict[tuple[str, int], float] = {}
    for file in guarded_files(files) if notes else ():
        header = file.header
        is_job = file.has_job_library or _program(file) in LAUNCHER_PROGRAMS
        if header and (is_job or header.is_python):
            for process in (header.identity[:2], *header.lineage):
                job_starts[process] = max(header.time, job_starts.get(process, 0))

    def is_wrapper(note: RecordFile) -> bool:
        if not (note.header and note.unguarded):
            return False
        # After a spawn with a changed environment, the note has only the parent's pid.
        has_own_pid = note.hints.is_by_exec or not note.unguarded.cause
        return has_own_pid and job_starts.get(note.header.identity[:2], 0) > note.header.time

    return [note for note in notes if not is_wrapper(note)]


def _unguarded_parts_of_job(files: Sequence[RecordFile], coverage: Coverage) -> list[RecordFile]:
    guarded = guarded_files(files)
    # The ranks in which a guarded process loaded a library of the job's, or was a Python.
    with_library = {_rank(file) for file in guarded if file.has_job_library}
    with_python = {_rank(file) for file in guarded if file.header and file.header.is_python}
    are_ranks_complete = bool(coverage.ranks_seen) and not coverage.ranks_unseen
    # A Python that runs alone often sets RANK for itself, and its children then look like ranks.
    launchers = {name for header in headers_of(files) for name in header.launchers}
    is_rank_self_assigned = launchers == {"torch"} and None in with_python

    def is_part_of_job(note: RecordFile) -> bool:
        kind, is_rank, rank = note.hints.kind, note.hints.is_rank, _rank(note)
        is_rank_like = kind == "python" and note.hints.has_rank
        if kind == "launcher" and not is_rank:
            # A static program passes LD_PRELOAD on, so a launcher that it starts is guarded.
            is_static = note.unguarded and note.unguarded.reason == _STATIC_REASON
            return not is_static and rank not in with_library
        if rank is None and is_rank:  # It may be a tool that was given a rank's variables.
            return not are_ranks_complete or kind != "tool"
        if rank is None:
            return kind == "python" and not (with_library or with_python or coverage.ranks_seen)
        if is_rank_self_assigned and not is_rank_like:
            return False
        # A rank's script started it. It is the job unless the rank ran a likelier guarded program.
        return is_rank or (rank not in with_library and (rank not in with_python or is_rank_like))

    return list(filter(is_part_of_job, _notes_except_wrappers(files)))


def _causes(notes: Sequence[RecordFile]) -> str:
    """A rank's script runs small tools too. Name those only if nothing else ran unguarded."""
    likely = [note for note in notes if note.hints.is_rank or note.hints.kind != "tool"]
    items = (note.unguarded for note in likely or notes if note.unguarded)
    return some_of(list(dict.fromkeys(i.cause or f"{i.program} {i.reason}" for i in items)))


def _lost_after_user_change(files: Sequence[RecordFile]) -> str | None:
    if not any(file.name.endswith(".moved") and file.run for file in files):
        return None
    return "A process changed its user, and the records that it kept afterwards are not here."


def unseen_job(files: Sequence[RecordFile], coverage: Coverage) -> str | None:
    """Return a sentence on why the job, or some of its ranks, ran unguarded, or else None."""
    notes, launchers = _unguarded_parts_of_job(files, coverage), _launchers(files)
    lost = {rank for rank in map(_rank, notes) if rank is not None}
    was_launched = any(note.hints.is_rank or note.hints.kind == "launcher" for note in notes)
    if not (notes or (launchers and _is_world_incomplete(files, coverage))):
        return _lost_after_user_change(files)

    if notes and not (lost or launchers or was_launched):
        what = "The job's Python ran unguarded"
    elif not set(coverage.ranks_seen) - lost:
        what = "A launcher ran, but no rank was seen"
    elif lost:
        what = f"A launcher ran, but {ranks_phrase(lost)} ran unguarded"
    elif coverage.ranks_unseen:
        share = f"{len(coverage.ranks_seen):,} of {coverage.world_size:,} ranks"
        seen = f"{ranks_phrase(coverage.ranks_seen)}: {share}"
        what = f"A launcher ran, but not every rank was seen ({seen})"
    else:
        what = "A launcher ran, and some of its ranks ran unguarded"
    why = _causes(notes) or (
        f"{launchers[0]} did not pass LD_PRELOAD on, a rank did not start, "
        "or its host does not share the records' directory"
    )
    return f"{what}: {why}."
