"""Gets ranges of the rank's memory to a worker, for buffers.py.

Memory that a fork would share is mapped again from its file. Private memory is written to one file,
once however many objects use it, so a view is still a view in the worker.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import mmap
import os
from typing import IO, Any, List, NamedTuple, Tuple

from forkguard._job.workers.base import c_api
from forkguard._job.workers.base.placeholder import explain
from forkguard._job.workers.pickling.reduction import CannotCopy
from forkguard.errors import NotCarriedError

_ALIGNMENT = 64
_SMALL = 1 << 16

# (address in the rank, size) for private memory, or (open_mapping()'s arguments, start, size).
Location = Tuple[Any, ...]
Extents = List[Tuple[int, int, int]]  # Address in the rank, offset in the file, number of users.

# In a worker.
_copied = memoryview(b"")
_extents: Extents = []


def receive(descriptor: int, extents: Extents) -> None:
    global _copied
    _extents[:] = extents
    if extents:
        _copied = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    os.close(descriptor)


def open_mapping(source: int | str, length: int, offset: int, is_writable: bool) -> mmap.mmap:
    flags = os.O_RDWR if is_writable else os.O_RDONLY
    descriptor = os.dup(source) if isinstance(source, int) else os.open(source, flags)
    try:
        length = min(length, os.fstat(descriptor).st_size - offset)
        access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ
        return mmap.mmap(descriptor, length, access=access, offset=offset)
    finally:
        os.close(descriptor)


_open_mapping_once = functools.lru_cache(maxsize=None)(open_mapping)


def buffer_at(location: Any) -> Any:
    """Take a Location, or the object that owns the memory. A bytearray has no other user."""
    if type(location) is not tuple:
        return location
    if len(location) == 3:
        mapping, start, size = location
        return memoryview(_open_mapping_once(*mapping))[start : start + size]
    address, size = location
    start, offset, users = _extents[bisect.bisect(_extents, (address + 1,)) - 1]
    view = _copied[offset + address - start :][:size]
    return bytearray(view) if users == 1 and size < _SMALL else view


class _Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    is_writable: bool
    inode: int
    path: str


def _parse_mapping(line: bytes) -> _Mapping:
    span, access, offset, _, inode, *path = line.split(None, 5)
    start, end = (int(it, 16) for it in span.split(b"-"))
    name = os.fsdecode(b"".join(path).rstrip(b"\n"))
    return _Mapping(start, end, int(offset, 16), b"w" in access, int(inode), name)


def _find_file(inode: int, path: str) -> int | str:
    """Return a descriptor if there is one, which also works for a deleted file, or else a path."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            is_same = os.fstat(descriptor).st_ino == inode
            if is_same and os.readlink(f"/proc/self/fd/{descriptor}") == path:
                return descriptor
    with contextlib.suppress(OSError):
        if os.stat(path).st_ino == inode and os.path.isfile(path):
            return path
    raise CannotCopy("its memory is shared, and has no file behind it")


class MemoryWriter:
    """Collects the memory that one worker needs."""

    def __init__(self) -> None:
        # Each bytearray and array.array, by id(). Pickle copies them: they must own their memory.
        self.resizable: dict[int, Any] = {}
        self._ranges: list[tuple[int, int]] = []
        self._owners: list[object] = []  # Keeps the ranges valid until they are written.
        self._find_file = functools.lru_cache(maxsize=None)(_find_file)

    @functools.cached_property
    def _shared_mappings(self) -> list[_Mapping]:
        with open("/proc/self/maps", "rb") as file:
            return [_parse_mapping(it) for it in file if it.split(None, 2)[1].endswith(b"s")]

    def shared_mapping_at(self, address: int) -> _Mapping | None:
        return next((it for it in self._shared_mappings if it.start <= address < it.end), None)

    def locate_shared(self, address: int, size: int) -> Location | None:
        if not (mapping := self.shared_mapping_at(address)):
            return None
        if address + size > mapping.end:
            raise CannotCopy("its shared memory is mapped in several pieces")
        source = self._find_file(mapping.inode, mapping.path)
        arguments = source, mapping.end - mapping.start, mapping.offset, mapping.is_writable
        return arguments, address - mapping.start, size

    def locate(self, address: int, size: int, owner: object, *, may_be_shared: bool) -> Location:
        if may_be_shared and (location := self.locate_shared(address, size)):
            return location
        self._ranges.append((address, address + size))
        self._owners.append(owner)
        return address, size

    def _refuse_overlap_with_resizable(self, merged: list[list[int]]) -> None:
        for buffer in filter(len, self.resizable.values()):
            start = c_api.buffer_address(buffer)
            before = bisect.bisect(merged, [start + memoryview(buffer).nbytes])
            if before and merged[before - 1][1] > start:
                what = f"a {type(buffer).__name__} and a view of it"
                why = "they would no longer share their memory"
                raise NotCarriedError(explain(what, why, "Use a NumPy array as the buffer"))

    def write(self, file: IO[bytes]) -> Extents:
        merged: list[list[int]] = []
        for start, end in sorted(self._ranges):
            if merged and start < merged[-1][1]:
                merged[-1][1:] = max(end, merged[-1][1]), merged[-1][2] + 1
            else:
                merged.append([start, end, 1])
        self._refuse_overlap_with_resizable(merged)
        extents, offset = [], 0
        for start, end, users in merged:
            offset += file.write(bytes((start - offset) % _ALIGNMENT))
            extents.append((start, offset, users))
            offset += file.write(c_api.bytes_at(start, end - start))
        file.flush()
        return extents
