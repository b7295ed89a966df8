"""Copies an open file as a fork does: the same descriptor, and whatever its buffers hold."""

from __future__ import annotations

import io
import os
from typing import Any

from forkguard._job.workers.base import cpython
from forkguard._job.workers.pickling import reduction
from forkguard._job.workers.pickling.reduction import CannotCopy, Reduction, with_state

CLASSES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)


def _new_closed(mode: str, name: object) -> object:
    with open(os.devnull, mode.replace("x", "w")) as file:
        binary: Any = getattr(file, "buffer", file)
        binary.raw.name = name
    return file


def _reduce_open(file: Any) -> Reduction:
    if type(file) is io.FileIO:
        mode = file.mode
        if "a" in mode:  # Opening for append seeks, which would move the rank's position too.
            mode = "rb+" if "+" in mode else "wb"  # The descriptor still has O_APPEND.
        return io.FileIO, (file.fileno(), mode, file.closefd)
    binary = file.buffer if type(file) is io.TextIOWrapper else file
    if type(getattr(binary, "raw", binary)) not in (io.FileIO, io.BytesIO):
        raise CannotCopy("it reads or writes through another stream")
    if file is binary:
        size, state = cpython.read_buffered(file)
        return with_state(type(file), (file.raw, size), cpython.write_buffered, state)
    newline, state = cpython.read_text(file)
    arguments = binary, file.encoding, file.errors, newline, file.line_buffering, file.write_through
    return with_state(type(file), arguments, cpython.write_text, state)


def reduce_file(file: Any) -> Reduction:
    if file.closed:
        return _new_closed, (file.mode, file.name)
    return reduction.with_attributes(_reduce_open(file), dict(vars(file)))
