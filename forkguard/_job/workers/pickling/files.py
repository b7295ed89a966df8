"""Copies an open file as a fork does: the same descriptor, and whatever its buffers hold.

Python has no way to look into those buffers that does not read on, or wait for a thread that is
reading. So the fields of its C structures are copied, once a trial has shown their layout.
"""

from __future__ import annotations

import ctypes
import functools
import io
import os
from typing import Any, Callable

from forkguard._job.workers import raw_memory
from forkguard._job.workers.definitions import Reduction, with_state


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


_HEADER = [("header", ctypes.c_char * object.__basicsize__)]
_POSITIONS = "abs_pos pos raw_pos read_end write_pos write_end"


class _Buffered(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        ("raw", ctypes.c_void_p),
        *_fields(ctypes.c_int, "ok detached readable writable finalizing fast_closed_checks"),
        ("abs_pos", ctypes.c_int64),
        ("buffer", ctypes.c_void_p),
        *_fields(ctypes.c_int64, "pos raw_pos read_end write_pos write_end"),
        *_fields(ctypes.c_void_p, "lock owner"),
        ("buffer_size", ctypes.c_ssize_t),
    )


class _Text(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        *_fields(ctypes.c_int, "ok detached"),
        ("chunk_size", ctypes.c_ssize_t),
        *_fields(ctypes.c_void_p, "buffer encoding encoder decoder readnl errors writenl"),
        *_fields(ctypes.c_bool, "line_buffering write_through readuniversal readtranslate"),
        *_fields(ctypes.c_bool, "writetranslate seekable has_read1 telling finalizing"),
        ("encodefunc", ctypes.c_void_p),
        ("encoding_start_of_stream", ctypes.c_bool),
        ("decoded_chars", ctypes.c_void_p),
        ("decoded_chars_used", ctypes.c_ssize_t),
        ("pending_bytes", ctypes.c_void_p),
        ("pending_bytes_count", ctypes.c_ssize_t),
        ("snapshot", ctypes.c_void_p),
        ("b2cratio", ctypes.c_double),
    )


_TEXT_OBJECTS = ("decoded_chars", "pending_bytes", "snapshot")
_TEXT_NUMBERS = (
    *("chunk_size", "telling", "encoding_start_of_stream", "decoded_chars_used"),
    *("pending_bytes_count", "b2cratio"),
)


def _object_at(address: int | None) -> Any:
    return ctypes.cast(address, ctypes.py_object).value if address else None


@functools.lru_cache(maxsize=None)
def _check_layouts() -> None:
    binary = io.BufferedReader(io.BytesIO(b"a\nbc\n"), 24)
    text = io.TextIOWrapper(binary, "ascii")
    text.readline()
    ours, buffered = _Text.from_address(id(text)), _Buffered.from_address(id(binary))
    found = ours.buffer, ours.decoded_chars_used, ours.b2cratio, buffered.buffer_size
    if found != (id(binary), 2, 1.0, 24):
        raise TypeError("forkguard cannot read the buffers of this Python's files")


def _new_raw(descriptor: int, mode: str, closes: bool, name: Any) -> object:
    """Opening for append seeks, which would move the rank's position too."""
    if "a" in mode:  # The descriptor appends by itself.
        mode = "rb+" if "+" in mode else "wb"
    raw = io.FileIO(descriptor, mode, closes)
    raw.name = name
    return raw


def _reduce_raw(raw: Any) -> Reduction:
    return _new_raw, (raw.fileno(), raw.mode, raw.closefd, raw.name)


def _fill_buffered(file: Any, state: tuple[Any, ...]) -> None:
    data, positions, attributes = state
    fields = _Buffered.from_address(id(file))
    ctypes.memmove(fields.buffer, data, len(data))
    for name, position in positions.items():
        setattr(fields, name, position)
    vars(file).update(attributes)


def _reduce_buffered(file: Any) -> Reduction:
    _check_stream(file.raw)
    fields = _Buffered.from_address(id(file))
    positions = {name: getattr(fields, name) for name in _POSITIONS.split()}
    data = ctypes.string_at(fields.buffer, max(positions["read_end"], positions["write_end"], 0))
    arguments = file.raw, fields.buffer_size
    return with_state(type(file), arguments, _fill_buffered, (data, positions, dict(vars(file))))


def _fill_text(file: Any, state: tuple[Any, ...]) -> None:
    objects, numbers, coders, attributes = state
    fields = _Text.from_address(id(file))
    for name, value in objects.items():
        setattr(fields, name, None if value is None else raw_memory.share_reference(value))
    for name, number in numbers.items():
        setattr(fields, name, number)
    for name, coder_state in coders.items():
        _object_at(getattr(fields, name)).setstate(coder_state)
    vars(file).update(attributes)


def _reduce_text(file: Any) -> Reduction:
    _check_stream(getattr(file.buffer, "raw", file.buffer))
    fields = _Text.from_address(id(file))
    objects = {name: _object_at(getattr(fields, name)) for name in _TEXT_OBJECTS}
    numbers = {name: getattr(fields, name) for name in _TEXT_NUMBERS}
    coders = {
        name: coder.getstate()
        for name in ("encoder", "decoder")
        if (coder := _object_at(getattr(fields, name)))
    }
    newline = _object_at(fields.readnl)
    flushing = file.line_buffering, file.write_through
    arguments = file.buffer, file.encoding, file.errors, newline, *flushing
    return with_state(
        type(file), arguments, _fill_text, (objects, numbers, coders, dict(vars(file)))
    )


def _check_stream(raw: object) -> None:
    _check_layouts()
    if type(raw) not in (io.FileIO, io.BytesIO):
        raise TypeError("it reads or writes through another stream")


def _new_closed(mode: str, name: object) -> object:
    with open(os.devnull, mode.replace("x", "w")) as file:
        binary: Any = getattr(file, "buffer", file)
        binary.raw.name = name
    return file


def _unless_closed(reduce: Callable[[Any], Reduction]) -> Callable[[Any], Reduction]:
    return lambda file: (_new_closed, (file.mode, file.name)) if file.closed else reduce(file)


BY_TYPE: dict[type, Callable[[Any], Reduction]] = {
    io.FileIO: _unless_closed(_reduce_raw),
    io.BufferedReader: _unless_closed(_reduce_buffered),
    io.BufferedWriter: _unless_closed(_reduce_buffered),
    io.BufferedRandom: _unless_closed(_reduce_buffered),
    io.TextIOWrapper: _unless_closed(_reduce_text),
}
