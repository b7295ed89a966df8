"""Copies the objects that a fork carries and pickle does not."""

from __future__ import annotations

import _thread
import io
import marshal
import struct
import threading
import types
import weakref
from typing import Any, Callable

from forkguard._job.workers.definitions import Reduction, update_attributes, with_state

_open_files: list[object] = []


def _new_cell() -> object:
    return types.CellType()


def _fill_cell(cell: Any, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


def _reduce_cell(cell: Any) -> Reduction:
    try:
        return with_state(_new_cell, (), _fill_cell, (cell.cell_contents,))
    except ValueError:
        return _new_cell, ()


def _new_mapping_proxy(mapping: dict[Any, Any]) -> object:
    return types.MappingProxyType(mapping)


def _reopen(descriptor: int, mode: str, position: int | None, options: dict[str, Any]) -> object:
    if position is None:
        file = open(descriptor, mode, closefd=False, **options)  # noqa: SIM115
    else:  # What the rank has read ahead is not here, so the worker reads on by itself.
        file = open(f"/proc/self/fd/{descriptor}", mode, **options)  # noqa: SIM115
        file.seek(position)
    _open_files.append(file)
    return file


def _reduce_file(file: Any) -> Reduction:
    options: dict[str, Any] = {}
    binary = file
    if isinstance(file, io.TextIOWrapper):
        binary = file.buffer
        buffering = 1 if file.line_buffering or file.write_through else -1
        options = {"encoding": file.encoding, "errors": file.errors, "buffering": buffering}
    elif isinstance(file, io.FileIO):
        options = {"buffering": 0}
    raw = getattr(binary, "raw", binary)
    if not isinstance(raw, io.FileIO):
        raise TypeError("it reads or writes through another stream")
    mode = raw.mode if binary is file else raw.mode.replace("b", "")
    is_read_ahead = raw is not file and not file.writable() and file.seekable()
    return _reopen, (file.fileno(), mode, file.tell() if is_read_ahead else None, options)


def _new_weak_reference(target: object) -> object:
    return weakref.ref(set() if target is None else target)


def _view_of(mapping: dict[Any, Any], kind: str) -> object:
    return getattr(mapping, kind)()


def _new_local() -> object:
    return threading.local()


def _new_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


BY_TYPE: dict[type, Callable[[Any], Reduction]] = {
    types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
    types.CellType: _reduce_cell,
    types.MappingProxyType: lambda proxy: (_new_mapping_proxy, (dict(proxy),)),
    property: lambda it: (property, (it.fget, it.fset, it.fdel, it.__doc__)),
    classmethod: lambda method: (classmethod, (method.__func__,)),
    staticmethod: lambda method: (staticmethod, (method.__func__,)),
    _thread.LockType: lambda _: (_new_lock, (False,)),
    type(threading.RLock()): lambda _: (_new_lock, (True,)),
    threading.local: lambda it: with_state(_new_local, (), update_attributes, dict(vars(it))),
    weakref.ref: lambda reference: (_new_weak_reference, (reference(),)),
    weakref.WeakSet: lambda members: (weakref.WeakSet, (list(members),)),
    weakref.WeakKeyDictionary: lambda it: (weakref.WeakKeyDictionary, (dict(it),)),
    weakref.WeakValueDictionary: lambda it: (weakref.WeakValueDictionary, (dict(it),)),
    struct.Struct: lambda layout: (struct.Struct, (layout.format,)),
    type({}.keys()): lambda view: (_view_of, (dict.fromkeys(view), "keys")),
    type({}.values()): lambda view: (_view_of, (dict(enumerate(view)), "values")),
    type({}.items()): lambda view: (_view_of, (dict(view), "items")),
    **dict.fromkeys(
        (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO),
        _reduce_file,
    ),
}
