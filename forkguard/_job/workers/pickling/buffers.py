"""Reducers for arrays, tensors, mmaps, memoryviews and ctypes objects, which can share memory."""

from __future__ import annotations

import array
import ctypes
import mmap
import sys
from importlib import import_module
from typing import Any

from forkguard._job.workers.base.c_api import buffer_address
from forkguard._job.workers.base.introspection import all_attributes, base_names
from forkguard._job.workers.pickling import reduction
from forkguard._job.workers.pickling.memory import Location, MemoryWriter, buffer_at, open_mapping
from forkguard._job.workers.pickling.reduction import CannotCopy, Reduction, with_state

C_DATA: Any = ctypes.Array.__base__
_RESIZABLE = (bytearray, array.array)


def _owner_of(buffer: Any) -> Any:
    while True:
        inner = buffer.obj if type(buffer) is memoryview else getattr(buffer, "base", None)
        if inner is None:
            return buffer
        buffer = inner


def holds_pointers(kind: Any) -> bool:
    """For a ctypes class."""
    if issubclass(kind, (ctypes.Structure, ctypes.Union)):
        fields = (field for base in kind.__mro__ for field in vars(base).get("_fields_", ()))
        return any(holds_pointers(field[1]) for field in fields)
    if issubclass(kind, ctypes.Array):
        return holds_pointers(kind._type_)
    return not issubclass(kind, ctypes._SimpleCData) or kind._type_ in "PzZO"


def may_be_shared(buffer: Any) -> bool:
    """Say whether its memory belongs to an object of another kind, such as an mmap."""
    if issubclass(type(buffer), C_DATA):
        return not buffer._b_needsfree_ and not holds_pointers(type(buffer))
    owner = _owner_of(buffer)
    return owner is not buffer and type(owner) is not bytes and not hasattr(owner, "base")


def _reduce_mmap(mapped: mmap.mmap, memory: MemoryWriter) -> Reduction:
    location = memory.locate_shared(buffer_address(mapped), len(mapped))
    if not location:
        raise CannotCopy("it is a private mapping")
    (source, _, offset, is_writable), start, size = location
    arguments = source, size, offset + start, is_writable
    return with_state(open_mapping, arguments, mmap.mmap.seek, mapped.tell())


def _new_view(location: Any, start: int, size: int, layout: tuple[Any, ...]) -> object:
    code, shape, is_readonly = layout
    view = memoryview(buffer_at(location)).cast("B")[start : start + size]
    view = view.cast(code, shape) if size else view
    return view.toreadonly() if is_readonly else view


def reduce_view(view: memoryview, memory: MemoryWriter) -> Reduction:
    if not view.c_contiguous:
        raise CannotCopy("it is not contiguous")
    layout = view.format.lstrip("<"), view.shape, view.readonly
    address, owner = buffer_address(view), _owner_of(view)
    if not view.nbytes:
        return _new_view, (b"", 0, 0, layout)
    if isinstance(owner, _RESIZABLE):
        return _new_view, (owner, address - buffer_address(owner), view.nbytes, layout)
    location = memory.locate(address, view.nbytes, view, may_be_shared=True)
    return _new_view, (location, 0, view.nbytes, layout)


def _new_c_data(kind: Any, location: Any) -> object:
    return kind.from_buffer(buffer_at(location))


def _reduce_c_data(data: Any, memory: MemoryWriter) -> Reduction:
    if holds_pointers(type(data)):
        raise CannotCopy("it holds native pointers")
    address, size = ctypes.addressof(data), ctypes.sizeof(data)
    if not size:
        return _new_c_data, (type(data), bytearray())
    location = memory.locate(address, size, data, may_be_shared=may_be_shared(data))
    return _new_c_data, (type(data), location)


def _new_array(kind: Any, location: Any, layout: tuple[Any, ...], is_writable: bool) -> object:
    shape, dtype, offset, strides = layout
    ndarray = sys.modules["numpy"].ndarray  # Unpickling `kind` has imported it.
    created = ndarray.__new__(kind, shape, dtype, buffer_at(location), offset, strides)
    if not is_writable:
        created.flags.writeable = False
    return created


def reduce_array(value: Any, memory: MemoryWriter) -> Reduction:
    ndarray = sys.modules["numpy"].ndarray
    plain = value if type(value) is ndarray else ndarray.view(value, ndarray)
    owner, dtype, flags = _owner_of(plain), plain.dtype, plain.flags
    is_in_array = isinstance(owner, ndarray)
    is_owner_pickled = isinstance(owner, _RESIZABLE) or (
        dtype.kind == "O" and is_in_array and owner is not value
    )
    if plain.nbytes == 0 or (dtype.hasobject and not is_owner_pickled):
        return ndarray.__reduce__(value)  # type: ignore[no-any-return]
    first = low = high = plain.__array_interface__["data"][0]
    for length, stride in zip(plain.shape, plain.strides):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    if is_owner_pickled:
        location, low = owner, buffer_address(owner)
    else:
        is_private = is_in_array and owner.flags.owndata
        size = high + dtype.itemsize - low
        location = memory.locate(low, size, value, may_be_shared=not is_private)
    layout = plain.shape, dtype, first - low, plain.strides
    return _new_array, (type(value), location, layout, flags.writeable)


def _fill_tensor(tensor: Any, state: tuple[Any, ...]) -> None:
    tensor.grad, hooks = state
    for hook in hooks:
        tensor.register_hook(hook)


def _reduce_tensor(tensor: Any) -> Any:
    if tensor.device.type not in ("cpu", "meta"):
        raise CannotCopy(f"it is on {tensor.device}")
    reduced = tensor.__reduce_ex__(reduction.PROTOCOL)
    if not tensor.is_leaf or not (tensor.grad is not None or tensor._backward_hooks):
        return reduced
    hooks = list((tensor._backward_hooks or {}).values())
    return with_state(reduced[0], reduced[1], _fill_tensor, (tensor.grad, hooks))


def _new_storage(location: Location) -> object:
    torch, buffer = import_module("torch"), buffer_at(location)
    storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    return storage.clone() if isinstance(buffer, bytearray) else storage  # A clone can be resized.


def _new_empty_storage(size: int, device: object) -> object:
    return import_module("torch").UntypedStorage(size, device=device)


def _reduce_storage(storage: Any, memory: MemoryWriter) -> Any:
    """Return None for PyTorch's own shared memory, for which it registers a reducer."""
    if not hasattr(sys.modules["torch"].Tensor, "untyped_storage"):  # Before PyTorch 2.
        return None if storage.is_shared() else storage.__reduce__()
    address, size = storage.data_ptr(), storage.nbytes()
    # is_shared() is also true for a mapped file, which that reducer cannot send.
    mapping = storage.is_shared() and memory.shared_mapping_at(address)
    if mapping and mapping.path.startswith("/dev/shm/torch_"):
        return None
    if not size or storage.device.type == "meta":
        return _new_empty_storage, (size, storage.device)
    is_private = getattr(storage, "resizable", bool)()
    return _new_storage, (memory.locate(address, size, storage, may_be_shared=not is_private),)


def reduce(value: Any, memory: MemoryWriter) -> Any:
    """Return None for an object that this file does not know."""
    kind = type(value)
    if kind is mmap.mmap:
        return _reduce_mmap(value, memory)
    if kind is memoryview:
        return reduce_view(value, memory)
    if issubclass(kind, C_DATA):
        return reduction.with_attributes(_reduce_c_data(value, memory), all_attributes(value))
    if "numpy.ndarray" in base_names(kind):
        return reduction.with_attributes(reduce_array(value, memory), all_attributes(value))
    if "torch.Tensor" in base_names(kind):
        return _reduce_tensor(value)
    is_storage = getattr(sys.modules.get("torch"), "is_storage", None)
    if is_storage and is_storage(value) and not hasattr(value, "_untyped_storage"):
        return _reduce_storage(value, memory)
    return None
