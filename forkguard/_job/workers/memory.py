"""Arrays and tensors: memory that a fork would share stays shared, and the rest is copied."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import pickle
import sys
from importlib import import_module
from typing import Any

from forkguard._job.workers import descriptors
from forkguard._job.workers.definitions import Reduction


@functools.lru_cache(maxsize=None)
def _map(descriptor: int, length: int, offset: int, is_writable: bool) -> mmap.mmap:
    access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ
    length = min(length, os.fstat(descriptor).st_size - offset)
    return mmap.mmap(descriptor, length, access=access, offset=offset)


def _shared_mapping(address: int) -> tuple[int, tuple[int, int, int, bool]] | None:
    """Return where the shared mapping around an address starts, and _map()'s arguments."""
    with open("/proc/self/maps", "rb") as file:
        for line in file:
            span, access, offset, _, inode = line.split()[:5]
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                break
        else:
            return None
    if not access.endswith(b"s"):
        return None
    path = os.fsdecode(line.split(None, 5)[-1].rstrip(b"\n"))
    for descriptor in descriptors.list_open():
        with contextlib.suppress(OSError):
            is_same = os.fstat(descriptor).st_ino == int(inode)
            if is_same and os.readlink(f"/proc/self/fd/{descriptor}") == path:
                return start, (descriptor, end - start, int(offset, 16), b"w" in access)
    raise TypeError("its memory is shared, and has no file behind it")


def _address_of(buffer: object) -> int:
    view = (ctypes.c_void_p * 16)()  # Room for a Py_buffer, whose first field is the address.
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), view, 0)
    address = view[0]
    ctypes.pythonapi.PyBuffer_Release(view)
    return address or 0


def _new_mmap(mapping: tuple[int, int, int, bool], position: int) -> mmap.mmap:
    memory = _map.__wrapped__(*mapping)
    memory.seek(position)
    return memory


def reduce_mmap(memory: mmap.mmap) -> Reduction:
    found = _shared_mapping(address := _address_of(memory))
    if not found:
        raise TypeError("it is a private mapping")
    start, (descriptor, _, offset, is_writable) = found
    mapping = descriptor, len(memory), offset + address - start, is_writable
    return _new_mmap, (mapping, memory.tell())


def _new_shared_array(kind: Any, mapping: Any, offset: int, layout: dict[str, Any]) -> object:
    ndarray = import_module("numpy").ndarray
    return ndarray.__new__(kind, buffer=_map(*mapping), offset=offset, **layout)


def reduce_array(array: Any) -> Reduction | None:
    owner = array
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    if array.size == 0 or isinstance(owner, (sys.modules["numpy"].ndarray, bytes)):
        return None
    address = array.__array_interface__["data"][0]
    found = _shared_mapping(address)
    if not found:
        return None
    layout = {"shape": array.shape, "dtype": array.dtype, "strides": array.strides}
    return _new_shared_array, (type(array), found[1], address - found[0], layout)


def _new_storage(buffer: Any) -> object:
    torch = import_module("torch")
    storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    return storage.clone() if isinstance(buffer, bytearray) else storage


def reduce_torch(value: Any, torch: Any) -> Any:
    """Return None where torch's own reducer for workers is right: it makes memory shared."""
    is_tensor = isinstance(value, torch.Tensor)
    if not is_tensor and not torch.is_storage(value):
        return None
    if is_tensor:
        if value.device.type not in ("cpu", "meta"):
            raise TypeError(f"it is on {value.device}")
        return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if hasattr(value, "_untyped_storage") or value.is_shared():
        return None
    if not hasattr(torch.Tensor, "untyped_storage"):
        return value.__reduce__()
    if not value.nbytes():
        return type(value), ()
    contents = (ctypes.c_char * value.nbytes()).from_address(value.data_ptr())
    return _new_storage, (pickle.PickleBuffer(contents),)
