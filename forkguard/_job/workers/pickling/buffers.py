"""Arrays, tensors and other buffers, which are carried by their addresses.

Memory that a fork would share stays shared. The rest is copied once, however many objects look at
it, so a view is still a view in the worker.
"""

from __future__ import annotations

import array
import bisect
import contextlib
import ctypes
import functools
import mmap
import os
import pickle
import sys
from importlib import import_module
from typing import IO, Any, NamedTuple, Tuple

from forkguard._job.workers import descriptors
from forkguard._job.workers.absent import explain
from forkguard._job.workers.definitions import Reduction, with_state
from forkguard._job.workers.raw_memory import address_of, bytes_at
from forkguard.errors import NotCarriedError

C_DATA: Any = ctypes.Array.__base__
_ALIGNMENT = 64
_SMALL = 1 << 16
_GROWABLE = (bytearray, array.array)  # No such object can be made over memory that is there.


class _File(NamedTuple):
    source: int | str  # A descriptor, or else a path.
    length: int
    offset: int
    is_writable: bool


# Where memory is for the worker: (address in the rank, size), or (_File's fields, start, size).
_Place = Tuple[Any, ...]

# In the worker.
_copied = memoryview(b"")
_extents: list[tuple[int, int, int]] = []  # Address in the rank, offset in _copied, users.


def receive(descriptor: int, extents: list[tuple[int, int, int]]) -> None:
    global _copied
    _extents[:] = extents
    if extents:
        _copied = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    os.close(descriptor)


def _extent_around(address: int) -> tuple[int, int, int]:
    return _extents[bisect.bisect(_extents, (address + 1,)) - 1]


def _private_bytes(address: int, size: int) -> object:
    """Return a bytearray where nothing else looks at the memory and a copy is cheap."""
    start, offset, users = _extent_around(address)
    view = _copied[offset + address - start :][:size]
    return bytearray(view) if users == 1 and size < _SMALL else view


def _open_mapping(source: int | str, length: int, offset: int, is_writable: bool) -> mmap.mmap:
    flags = os.O_RDWR if is_writable else os.O_RDONLY
    descriptor = os.dup(source) if isinstance(source, int) else os.open(source, flags)
    try:
        length = min(length, os.fstat(descriptor).st_size - offset)
        access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ
        return mmap.mmap(descriptor, length, access=access, offset=offset)
    finally:
        os.close(descriptor)


_map_once = functools.lru_cache(maxsize=None)(_open_mapping)


def _buffer_at(place: Any) -> Any:
    if type(place) is not tuple:  # It is the object that owns the memory.
        return place
    if len(place) == 2:
        return _private_bytes(*place)
    file, start, size = place
    return memoryview(_map_once(*file))[start : start + size]


def _new_mmap(file: tuple[Any, ...], position: int) -> mmap.mmap:
    memory = _open_mapping(*file)
    memory.seek(position)
    return memory


def _new_array(kind: Any, place: Any, layout: tuple[Any, ...], is_writable: bool) -> object:
    shape, dtype, offset, strides = layout
    ndarray = (sys.modules.get("numpy") or import_module("numpy")).ndarray
    created = ndarray.__new__(kind, shape, dtype, _buffer_at(place), offset, strides)
    if not is_writable:
        created.flags.writeable = False
    return created


def _new_view(place: Any, start: int, size: int, like: tuple[Any, ...]) -> object:
    code, shape, is_readonly = like
    view = memoryview(_buffer_at(place)).cast("B")[start : start + size]
    view = view.cast(code, shape) if size else view
    return view.toreadonly() if is_readonly else view


def _new_c_data(kind: Any, place: Any) -> object:
    return kind.from_buffer(_buffer_at(place))


def _new_storage(place: _Place) -> object:
    torch, buffer = import_module("torch"), _buffer_at(place)
    storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    return storage.clone() if isinstance(buffer, bytearray) else storage  # It can then be resized.


def _new_blank_storage(size: int, device: object) -> object:
    return import_module("torch").UntypedStorage(size, device=device)


def _fill_tensor(tensor: Any, state: tuple[Any, ...]) -> None:
    tensor.grad, hooks = state
    for hook in hooks:
        tensor.register_hook(hook)


def _owner_of(buffer: Any) -> Any:
    while True:
        inner = buffer.obj if type(buffer) is memoryview else getattr(buffer, "base", None)
        if inner is None:
            return buffer
        buffer = inner


def _holds_pointers(kind: Any) -> bool:
    if issubclass(kind, (ctypes.Structure, ctypes.Union)):
        fields = (field for base in kind.__mro__ for field in vars(base).get("_fields_", ()))
        return any(_holds_pointers(field[1]) for field in fields)
    if issubclass(kind, ctypes.Array):
        return _holds_pointers(kind._type_)
    return not issubclass(kind, ctypes._SimpleCData) or kind._type_ in "PzZO"


def c_data_bytes(data: Any) -> bytes | None:
    """Return None for a ctypes object that holds pointers."""
    if _holds_pointers(type(data)):
        return None
    return ctypes.string_at(ctypes.addressof(data), ctypes.sizeof(data))


def is_borrowed(buffer: Any) -> bool:
    """Say whether it looks at the memory of something of another kind, which may be shared."""
    if issubclass(type(buffer), C_DATA):
        return not buffer._b_needsfree_ and not _holds_pointers(type(buffer))
    owner = _owner_of(buffer)
    return owner is not buffer and type(owner) is not bytes and not hasattr(owner, "base")


def _source_of(inode: int, path: str) -> int | str:
    for descriptor in descriptors.list_open():
        with contextlib.suppress(OSError):
            is_same = os.fstat(descriptor).st_ino == inode
            if is_same and os.readlink(f"/proc/self/fd/{descriptor}") == path:
                return descriptor
    with contextlib.suppress(OSError):
        if os.stat(path).st_ino == inode and os.path.isfile(path):
            return path
    raise TypeError("its memory is shared, and has no file behind it")


class Memory:
    """The memory that goes into one parcel."""

    def __init__(self) -> None:
        self._wanted: list[tuple[int, int]] = []
        self._holders: list[object] = []  # They keep that memory until it is written.
        self._growable: dict[int, Any] = {}
        self._sources: dict[tuple[int, str], int | str] = {}

    @functools.cached_property
    def _shared_mappings(self) -> list[tuple[int, int, list[bytes]]]:
        with open("/proc/self/maps", "rb") as file:
            lines = [line.split(None, 5) for line in file if b"s " in line]
        spans = [(fields[0].split(b"-"), fields) for fields in lines if fields[1].endswith(b"s")]
        return [(int(start, 16), int(end, 16), fields) for (start, end), fields in spans]

    def _shared(self, address: int, size: int) -> tuple[_File, int, int] | None:
        for start, end, (_, access, offset, _, inode, *path) in self._shared_mappings:
            if start <= address < end:
                if address + size > end:
                    raise TypeError("its shared memory is mapped in several pieces")
                key = int(inode), os.fsdecode(b"".join(path).rstrip(b"\n"))
                if key not in self._sources:
                    self._sources[key] = _source_of(*key)
                file = _File(self._sources[key], end - start, int(offset, 16), b"w" in access)
                return file, address - start, size
        return None

    def _is_torchs(self, address: int) -> bool:
        return any(
            start <= address < end and fields[-1].startswith(b"/dev/shm/torch_")
            for start, end, fields in self._shared_mappings
        )

    def _place(self, address: int, size: int, holder: object, *, may_be_shared: bool) -> _Place:
        if may_be_shared and (shared := self._shared(address, size)):
            return (tuple(shared[0]), *shared[1:])
        self._wanted.append((address, address + size))
        self._holders.append(holder)
        return address, size

    def note_growable(self, buffer: Any) -> None:
        self._growable[id(buffer)] = buffer

    def _check_growable(self, merged: list[list[int]]) -> None:
        for buffer in filter(len, self._growable.values()):
            start = address_of(buffer)
            before = bisect.bisect(merged, [start + memoryview(buffer).nbytes])
            if before and merged[before - 1][1] > start:
                what = f"a {type(buffer).__name__} and a view of it"
                why = "they would no longer share their memory"
                raise NotCarriedError(explain(what, why, "Use a NumPy array as the buffer"))

    def write(self, file: IO[bytes]) -> list[tuple[int, int, int]]:
        """Return the extents, for receive()."""
        merged: list[list[int]] = []
        for start, end in sorted(self._wanted):
            if merged and start < merged[-1][1]:
                merged[-1][1:] = max(end, merged[-1][1]), merged[-1][2] + 1
            else:
                merged.append([start, end, 1])
        self._check_growable(merged)
        extents, offset = [], 0
        for start, end, users in merged:
            offset += file.write(bytes((start - offset) % _ALIGNMENT))
            extents.append((start, offset, users))
            offset += file.write(bytes_at(start, end - start))
        file.flush()
        return extents

    def reduce_mmap(self, memory: mmap.mmap) -> Reduction:
        shared = self._shared(address_of(memory), len(memory))
        if not shared:
            raise TypeError("it is a private mapping")
        file, start, size = shared
        return _new_mmap, (
            tuple(file._replace(length=size, offset=file.offset + start)),
            memory.tell(),
        )

    def reduce_view(self, view: memoryview) -> Reduction:
        if not view.c_contiguous:
            raise TypeError("it is not contiguous")
        like = view.format.lstrip("<"), view.shape, view.readonly
        address, owner = address_of(view), _owner_of(view)
        if not view.nbytes:
            return _new_view, (b"", 0, 0, like)
        if isinstance(owner, _GROWABLE):
            return _new_view, (owner, address - address_of(owner), view.nbytes, like)
        place = self._place(address, view.nbytes, view, may_be_shared=True)
        return _new_view, (place, 0, view.nbytes, like)

    def reduce_c_data(self, data: Any) -> Reduction:
        if _holds_pointers(type(data)):
            raise TypeError("it holds native pointers")
        address, size = ctypes.addressof(data), ctypes.sizeof(data)
        if not size:
            return _new_c_data, (type(data), bytearray())
        place = self._place(address, size, data, may_be_shared=not data._b_needsfree_)
        return _new_c_data, (type(data), place)

    def reduce_array(self, value: Any) -> Reduction:
        ndarray = sys.modules["numpy"].ndarray
        plain = value if type(value) is ndarray else ndarray.view(value, ndarray)
        owner, dtype, flags = _owner_of(plain), plain.dtype, plain.flags
        is_in_array = isinstance(owner, ndarray)
        is_by_owner = isinstance(owner, _GROWABLE) or (
            dtype.kind == "O" and is_in_array and owner is not value
        )
        if plain.nbytes == 0 or (dtype.hasobject and not is_by_owner):
            return ndarray.__reduce__(value)  # type: ignore[no-any-return]
        first = low = high = plain.__array_interface__["data"][0]
        for length, stride in zip(plain.shape, plain.strides):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        if is_by_owner:
            place, low = owner, address_of(owner)
        else:
            is_private = is_in_array and owner.flags.owndata
            size = high + dtype.itemsize - low
            place = self._place(low, size, value, may_be_shared=not is_private)
        layout = plain.shape, dtype, first - low, plain.strides
        return _new_array, (type(value), place, layout, flags.writeable)

    def reduce_torch(self, value: Any, torch: Any) -> Any:
        """Return None where torch's own reducer for workers is right: for its shared memory."""
        if issubclass(type(value), torch.Tensor):
            if value.device.type not in ("cpu", "meta"):
                raise TypeError(f"it is on {value.device}")
            reduction = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            if not value.is_leaf or not (value.grad is not None or value._backward_hooks):
                return reduction
            hooks = list((value._backward_hooks or {}).values())
            return with_state(reduction[0], reduction[1], _fill_tensor, (value.grad, hooks))
        if not torch.is_storage(value) or hasattr(value, "_untyped_storage"):
            return None
        if not hasattr(torch.Tensor, "untyped_storage"):
            return None if value.is_shared() else value.__reduce__()
        # torch also calls a file that it has mapped shared, and cannot send it.
        if value.is_shared() and self._is_torchs(value.data_ptr()):
            return None
        if not value.nbytes() or value.device.type == "meta":
            return _new_blank_storage, (value.nbytes(), value.device)
        may_be_shared = not getattr(value, "resizable", bool)()
        place = self._place(value.data_ptr(), value.nbytes(), value, may_be_shared=may_be_shared)
        return _new_storage, (place,)
