"""Calls to libc and to Python's public C API. They work on any CPython, unlike cpython.py."""

from __future__ import annotations

import ctypes
import mmap
import sys
from typing import Any

POINTER = ctypes.c_void_p
WORD = ctypes.sizeof(POINTER)
libc = ctypes.CDLL(None)  # With libm, which Python links.

_LOWEST_ADDRESS = 1 << 40  # Smaller integers are too often ordinary data.
# All of memory but the first word: ctypes refuses to make a buffer at address 0.
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize // WORD * WORD)).from_address(WORD)).cast("B")


def function(name: str, result: Any, *parameters: Any) -> Any:
    """Declare a function, leaving alone the declaration that the job sees in ctypes.pythonapi."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


# These take an object's id(): py_object would look up attributes on the object.
_add_reference = function("Py_IncRef", None, POINTER)
_get_dict = function("PyObject_GenericGetDict", ctypes.py_object, POINTER, POINTER)
_get_buffer = function("PyObject_GetBuffer", ctypes.c_int, POINTER, POINTER, ctypes.c_int)
_release_buffer = function("PyBuffer_Release", None, POINTER)
get_type_slot = function("PyType_GetSlot", POINTER, POINTER, ctypes.c_int)
gc_untrack = function("PyObject_GC_UnTrack", None, POINTER)


def keep_alive(value: object) -> None:
    """Leak a reference, so that the object is never freed or finalized."""
    _add_reference(id(value))


def instance_dict(value: object) -> dict[str, Any]:
    """Return the real __dict__, whatever the class says. Not for a static type."""
    return _get_dict(id(value), None)  # type: ignore[no-any-return]


def bytes_at(address: int, size: int) -> memoryview:
    return _MEMORY[address - WORD : address - WORD + size]


def buffer_address(buffer: object) -> int:
    view = (POINTER * 16)()  # Room for a Py_buffer, whose first field is the address.
    _get_buffer(id(buffer), view, 0x11C)  # PyBUF_FULL_RO, which accepts any strides.
    address = view[0]
    _release_buffer(view)
    return address or 0


def is_mapped(address: int) -> bool:
    page = POINTER(address - address % mmap.PAGESIZE)
    return not libc.mincore(page, ctypes.c_size_t(1), ctypes.byref(ctypes.c_char()))


def is_address(value: Any) -> bool:
    """Guess whether a value is an id() or a native pointer, which is useless in another process."""
    return type(value) is int and _LOWEST_ADDRESS < value < sys.maxsize and is_mapped(value)
