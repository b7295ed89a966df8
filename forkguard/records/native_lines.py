"""Finds the source line of a native frame in the program's DWARF debug information."""

from __future__ import annotations

import functools
import os
import time
from typing import Any, Sequence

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


@functools.lru_cache(maxsize=None)
def _line_at(path: str, offset: int) -> tuple[str, int] | None:
    from elftools.elf.elffile import ELFFile

    with open(path, "rb") as file:
        elf = ELFFile(file)
        if not _is_small_enough(elf):
            return None
        deadline = time.process_time() + _SECONDS_FOR_A_SEARCH
        dwarf: Any = elf.get_dwarf_info(relocate_dwarf_sections=False)
        ranges = dwarf.get_aranges()
        start = ranges.cu_offset_at_addr(offset) if ranges else None
        for unit in dwarf.iter_CUs() if start is None else [dwarf.get_CU_at(start)]:
            program = dwarf.line_program_for_CU(unit)
            if time.process_time() > deadline:
                break
            if program and program["unit_length"] > _LARGEST_LINE_PROGRAM:
                continue
            rows = (
                [entry.state for entry in program.get_entries() if entry.state] if program else []
            )
            for row, following in zip(rows, rows[1:]):
                if not row.end_sequence and row.address <= offset < following.address:
                    return _file_name(unit, program, row.file), row.line
    return None


def _is_part_of_python(path: str) -> bool:
    return os.path.basename(path).startswith(("python", "libpython")) or "/lib-dynload/" in path


def locate(stack: Sequence[NativeFrame], seen_at: float) -> Frame | None:
    """Return the innermost native frame that has a source line in the user's code, if any."""
    for frame in stack[:_FRAMES_TRIED]:
        path = frame.library
        if _is_part_of_python(path):  # The frames from here outwards are the interpreter's.
            break
        try:
            if path.startswith(_SYSTEM_DIRECTORIES) or not os.path.isfile(path):
                continue
            was_rebuilt = os.path.getmtime(path) > seen_at
            if was_rebuilt or not _mentions_line_table(path):
                continue
            found = _line_at(path, frame.offset)
        except Exception:  # pyelftools can raise anything on a bad file, and the line is optional.
            continue
        if found and 0 <= found[1] < 2**31 and not found[0].startswith(_SYSTEM_DIRECTORIES):
            return Frame(found[0], found[1], frame.symbol or "?")
    return None
