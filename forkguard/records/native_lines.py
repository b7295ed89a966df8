"""Finds the source line of a native frame in the program's DWARF debug information."""

from __future__ import annotations

import functools
import math
import os
import time
from typing import Any, Iterator, Sequence

from forkguard.records import kept_lines
from forkguard.records.sites import Frame, NativeFrame

_SYSTEM_DIRECTORIES = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/", "/usr/include/")
_FRAMES_TRIED = 8
_LARGEST_DEBUG_INFO = 256 << 20  # after decompression
_LARGEST_LINE_PROGRAM = 2 << 20
_SECONDS_FOR_A_SEARCH = 5


def _mentions_line_table(path: str) -> bool:
    """Search the section names near the file's end, to spare most runs importing pyelftools."""
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - (1 << 16)))
        return b".debug_line" in file.read()


def _file_name(unit: Any, program: Any, number: int) -> str:
    first = 0 if program.header.version >= 5 else 1
    entry = program["file_entry"][number - first]
    index = entry.dir_index - first
    directory = program["include_directory"][index] if index >= 0 else b""
    build_directory = unit.get_top_DIE().attributes.get("DW_AT_comp_dir")
    path = os.path.join(build_directory.value if build_directory else b"", directory, entry.name)
    return os.path.normpath(os.fsdecode(path))


def _is_small_enough(elf: Any) -> bool:
    """pyelftools reads each debug section into memory, and decompresses some without a limit."""
    sizes = []
    for section in elf.iter_sections():
        if section.name.startswith(".zdebug") or (section.compressed and not section.data_size):
            return False
        if section.name.startswith((".debug", ".eh_frame", ".gnu_debug")):
            sizes.append(max(section.data_size, section["sh_size"]))
    return sum(sizes) <= _LARGEST_DEBUG_INFO


@functools.lru_cache(maxsize=2)
def _debug_information(path: str, _built: float) -> Any:
    from elftools.elf.elffile import ELFFile

    with open(path, "rb") as file:
        elf = ELFFile(file)
        return elf.get_dwarf_info(relocate_dwarf_sections=False) if _is_small_enough(elf) else None


@functools.lru_cache(maxsize=None)
def _line_at(path: str, built: float, offset: int) -> tuple[str, int] | None:
    dwarf = _debug_information(path, built) if _mentions_line_table(path) else None
    if not dwarf:
        return None
    deadline = time.process_time() + _SECONDS_FOR_A_SEARCH
    ranges = dwarf.get_aranges()
    start = ranges.cu_offset_at_addr(offset) if ranges else None
    for unit in dwarf.iter_CUs() if start is None else [dwarf.get_CU_at(start)]:
        program = dwarf.line_program_for_CU(unit)
        if time.process_time() > deadline:
            break
        if program and program["unit_length"] > _LARGEST_LINE_PROGRAM:
            continue
        rows = [entry.state for entry in program.get_entries() if entry.state] if program else []
        for row, following in zip(rows, rows[1:]):
            if not row.end_sequence and row.address <= offset < following.address:
                return _file_name(unit, program, row.file), row.line
    return None


def _is_part_of_python(path: str) -> bool:
    return os.path.basename(path).startswith(("python", "libpython")) or "/lib-dynload/" in path


def _line_of(frame: NativeFrame, seen_at: float) -> tuple[str, int] | None:
    path = frame.library
    try:
        built = os.path.getmtime(path) if os.path.isfile(path) else math.inf
        if built > seen_at:
            return kept_lines.find(frame, seen_at)
        found = _line_at(path, built, frame.offset)
    except Exception:  # pyelftools can raise anything on a bad file, and the line is optional.
        return None
    if found:
        kept_lines.add(frame, built, found)
    return found


def of_stack(stack: Sequence[NativeFrame], seen_at: float) -> Iterator[Frame]:
    """Yield the frames that have a source line in the user's code, the innermost first."""
    for frame in stack:
        if _is_part_of_python(
            frame.library
        ):  # The frames from here outwards are the interpreter's.
            break
        found = not frame.library.startswith(_SYSTEM_DIRECTORIES) and _line_of(frame, seen_at)
        if found and 0 <= found[1] < 2**31 and not found[0].startswith(_SYSTEM_DIRECTORIES):
            yield Frame(found[0], found[1], frame.symbol or "?")


def locate(stack: Sequence[NativeFrame], seen_at: float) -> Frame | None:
    return next(of_stack(stack[:_FRAMES_TRIED], seen_at), None)
