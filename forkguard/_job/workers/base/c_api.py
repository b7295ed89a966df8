"""Reads this process's memory by address, which touches no reference count and copies no page."""

from __future__ import annotations

import ctypes
import gc
import mmap
import sys
from typing import Any

WORD = ctypes.sizeof(ctypes.c_void_p)
_LOWEST_MAPPING = 1 << 40  # Smaller integers are too often data.
_libc = ctypes.CDLL(None)
_untrack = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyObject_GC_UnTrack", ctypes.pythonapi))


# All of memory but its first word: ctypes makes no buffer at address 0.
_BYTES = memoryview((ctypes.c_char * (sys.maxsize // WORD * WORD)).from_address(WORD)).cast("B")
WORDS = _BYTES.cast("P")


def bytes_at(address: int, size: int) -> memoryview:
    return _BYTES[address - WORD : address - WORD + size]


def first_word(value: object) -> int:
    """Return the index in WORDS at which an object starts."""
    return id(value) // WORD - 1


def word_holding(owner: object, member: object) -> int:
    """Return which word of an object points to the member."""
    start = first_word(owner)
    return WORDS[start : start + type(owner).__basicsize__ // WORD].tolist().index(id(member))


def address_of(buffer: object) -> int:
    view = (ctypes.c_void_p * 16)()  # Room for a Py_buffer, whose first field is the address.
    any_layout = 0x11C  # PyBUF_FULL_RO
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), view, any_layout)
    address = view[0]
    ctypes.pythonapi.PyBuffer_Release(view)
    return address or 0


def is_address(value: Any) -> bool:
    """An id() or a native pointer, which means nothing in another process."""
    if type(value) is not int or not _LOWEST_MAPPING < value < sys.maxsize:
        return False
    page = ctypes.c_void_p(value - value % mmap.PAGESIZE)
    return not _libc.mincore(page, ctypes.c_size_t(1), ctypes.byref(ctypes.c_char()))


def holders_of(kind: type, *members: object) -> list[Any]:
    """Find the interpreter's own lists or dicts, which no name leads to, by what they hold."""
    found = [holder for holder in gc.get_referrers(*members) if type(holder) is kind]
    if not found and gc.get_freeze_count():  # The job has called gc.freeze().
        gc.unfreeze()
        found = [holder for holder in gc.get_referrers(*members) if type(holder) is kind]
        gc.freeze()
    return found


def hide_from_collector(container: object) -> None:
    """For one that never changes again: so many would slow every collection of the job's."""
    _untrack(id(container))


def share_reference(value: object) -> int:
    """Return the address of an object, for a native field that will own a reference to it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return id(value)
