"""Reads a log as chunks of text, or says why it cannot."""

from __future__ import annotations

import io
import os
import re
import sys
from typing import Any, Iterator, Sequence

import webencodings
from xopen import xopen

from forkguard._util import progress
from forkguard.errors import InputError

STDIN = "-"
CHUNK_SIZE = 1 << 19
_SAMPLE_SIZE = 1 << 16
# Input that expands beyond both of these is refused as a decompression bomb.
_ALWAYS_READ, _MAX_RATIO = 256 << 20, 500
_ARCHIVE_OR_PROGRAM = re.compile(r"PK\x03\x04|\x7fELF|.{0,257}ustar {0,2}\0", re.S)
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_BOMB = (
    f"it unpacks to more than {_MAX_RATIO} times its size: if it really is a log, unpack it and "
    "pipe it to `forkguard explain -`"
)
_NOT_TEXT = (
    "it is binary, or its compression or encoding is unknown: if it is a log, unpack it or "
    "convert it to UTF-8"
)


class EmptyLogError(InputError):
    pass


class BinaryLogError(InputError):
    pass


class _CountingReader(io.RawIOBase):
    """Counts the bytes read, which a pipe cannot report.

    It also has no name, so xopen goes by the content: browsers unpack job.log.gz as they save it.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file, self.count = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._file.readinto(buffer) or 0
        self.count += size
        return size


def _bytes(path: str, file: io.FileIO) -> Iterator[bytes]:
    source, file_size = _CountingReader(file), os.fstat(file.fileno()).st_size
    packed = io.BufferedReader(source)
    stream: Any = xopen(packed, "rb", threads=0)
    # A read that meets a truncated end returns nothing, so small reads save the text before it.
    step = CHUNK_SIZE if stream is packed else 512
    parts: list[bytes] = []
    size = yielded = 0
    try:
        while part := stream.read1(step):
            parts.append(part)
            size += len(part)
            if size - yielded >= CHUNK_SIZE:
                if size > max(_ALWAYS_READ, _MAX_RATIO * source.count):
                    raise InputError(_BOMB)
                progress.tell(path, source.count if file_size else 0, file_size or None)
                yield b"".join(parts)
                parts, yielded = [], size
    except Exception as error:  # Each of xopen's decompressors has its own exception type.
        yield b"".join(parts)
        if isinstance(error, InputError) or getattr(error, "errno", None):
            raise
        raise InputError("its compressed data is cut short or damaged") from error
    progress.tell(path, file_size, file_size or None)
    yield b"".join(parts)


def _is_binary(sample: str, phrases: Sequence[str]) -> bool:
    controls, undecoded = len(_CONTROL.findall(sample)), sample.count("\ufffd")
    is_odd = controls > 0.04 * len(sample) or undecoded > 0.5 * len(sample)  # Random bytes: 0.1
    # A job may print binary data, but its log starts as text, which no compressed file does.
    has_message = any(phrase in sample for phrase in phrases if len(phrase) > 12)
    return is_odd and not (has_message and not _CONTROL.search(sample, 0, 16))


def _checked(chunks: Iterator[str], phrases: Sequence[str], has_end: bool) -> Iterator[str]:
    """Drop NUL, which truncation or appending over NFS leaves in a log. Refuse what is no text."""
    head, size = "", 0
    for chunk in chunks:
        if not size and _ARCHIVE_OR_PROGRAM.match(chunk):
            raise BinaryLogError("it is a binary archive or a program: unpack it if it holds logs")
        head, size = chunk.replace("\0", ""), size + len(chunk)
        if head or (size > _ALWAYS_READ and not has_end):
            break
    if (size and not head) or _is_binary(head[:_SAMPLE_SIZE], phrases):
        raise BinaryLogError(_NOT_TEXT)
    if size < CHUNK_SIZE // 4 and not head.strip():
        next(chunks, None)  # A compressed file that is cut short this early is not empty.
        raise EmptyLogError("it is empty")
    ends_lines_with_cr = "\n" not in head and size < CHUNK_SIZE
    yield head.replace("\r", "\n") if ends_lines_with_cr else head
    # Looking for NUL is slow in non-ASCII text, and lines.py drops any that come only later.
    yield from (chunk.replace("\0", "") for chunk in chunks) if size > len(head) else chunks


def read(path: str, phrases: Sequence[str]) -> Iterator[str]:
    """Yield the log's text, or raise InputError. A file with one of `phrases` counts as text."""
    if path == STDIN and sys.stdin is None:
        raise InputError("it is closed")
    try:
        with io.FileIO(0 if path == STDIN else path, closefd=path != STDIN) as file:
            chunks, _ = webencodings.iter_decode(_bytes(path, file), "utf-8")
            yield from _checked(chunks, phrases, has_end=os.path.isfile(file.fileno()))
    except FileNotFoundError as error:
        raise InputError("it does not exist (no such file or directory)") from error
    except OSError as error:
        raise InputError(error.strerror or str(error)) from error
