"""Finds the logs, and reads each as chunks of UTF-8 whatever it was saved as."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import os
import re
import sys
import zlib
from typing import Any, Callable, Iterator, Sequence

from forkguard._util import progress
from forkguard.errors import InputError

STDIN = "-"
CHUNK_SIZE = 1 << 20
_SAMPLE_SIZE = 1 << 16
_DEEPEST_DIRECTORY = 100
# A log that unpacks to more than both of these is taken for a bomb.
_ALWAYS_UNPACKED, _HIGHEST_RATIO = 256 << 20, 500
_MOST_CONTROLS_IN_TEXT = 0.04  # Random bytes have a tenth.

_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_ARCHIVES = re.compile(rb"PK\x03\x04|\x28\xb5\x2f\xfd|.{257}ustar[\0 ]", re.S)
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROLS = bytes(set(range(32)) - set(b"\a\b\t\n\v\f\r\x1b"))
_RANK_IN_PATH = re.compile(
    r"(?:(?<![a-z])(?<!local_)(?:rank|task|workerlog)[._-]?|attempt_\d+/)(\d{1,7})(?!\d)"
    r"[^/]*(?:/(?:std)?(?:err|out|log)[^/]*)?$",
    re.I,
)


class NotALogError(InputError):
    """The file is empty or binary, which is no fault in a directory of logs."""


def files_below(directory: str, on_error: Callable[[OSError], None]) -> list[str]:
    found = []
    for parent, folders, names in os.walk(directory, onerror=on_error):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if folders and parent[len(directory) :].count("/") >= _DEEPEST_DIRECTORY:
            on_error(OSError(None, f"it is nested more than {_DEEPEST_DIRECTORY} deep", parent))
            folders.clear()
        found += [os.path.join(parent, name) for name in names if not name.startswith(".")]
    # Opening a FIFO that nobody named would hang.
    return sorted(filter(os.path.isfile, found), key=lambda path: re.sub(r"\d+", _padded, path))


def _padded(digits: re.Match[str]) -> str:
    return digits[0].zfill(12)


def rank_in_path(path: str) -> int | None:
    match = _RANK_IN_PATH.search(path)
    return int(match[1]) if match else None


class _Replayed(io.RawIOBase):
    """A stream with its first bytes put back: a pipe cannot seek."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = head, rest
        self.consumed = 0

    def read(self, size: int = -1) -> bytes:
        if not self._head:
            data = bytes(self._rest.read(size))
            self.consumed += len(data)
            return data
        taken, self._head = self._head[:size], self._head[size:]
        return taken


def _unpacked(stream: Any) -> Iterator[bytes]:
    head = stream.read(8)
    stream = _Replayed(head, stream)
    for magic, unpack in _UNPACKERS.items():
        if head.startswith(magic):
            # read() would drop what it had unpacked on meeting a truncated end.
            return _short_of_a_bomb(_gathered(unpack(stream).read1), stream)
    return _gathered(stream.read)


def _short_of_a_bomb(chunks: Iterator[bytes], packed: _Replayed) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > max(_ALWAYS_UNPACKED, _HIGHEST_RATIO * packed.consumed):
            raise InputError(
                f"it unpacks to more than {_HIGHEST_RATIO} times its size: if it is a log all the "
                "same, unpack it into `forkguard explain -`"
            )
        yield chunk


def _gathered(read: Callable[[int], bytes]) -> Iterator[bytes]:
    parts, size = [], 0
    try:
        for part in iter(lambda: read(CHUNK_SIZE), b""):
            parts.append(part)
            size += len(part)
            if size >= CHUNK_SIZE:
                yield b"".join(parts)
                parts, size = [], 0
    except (EOFError, OSError, zlib.error, lzma.LZMAError):
        if parts:
            yield b"".join(parts)
        raise
    yield b"".join(parts)


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0:2048:2], head[1:2048:2]
    for encoding, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high.count(0) > 0.7 * len(high) and low.count(0) < 0.05 * len(low):
            return encoding
    return None


def _is_binary(head: bytes, phrases: Sequence[bytes]) -> bool:
    # Ranks that append to one file over NFS leave runs of NUL in it.
    sample = re.sub(b"\0{32,}", b"", head)[:_SAMPLE_SIZE]
    controls = len(sample) - len(sample.translate(None, _CONTROLS))
    if not sample or sample.startswith(b"\x7fELF"):
        return True
    is_odd = controls > _MOST_CONTROLS_IN_TEXT * len(sample)
    return is_odd and not any(phrase in sample for phrase in phrases if len(phrase) > 12)


def _as_text(chunks: Iterator[bytes], phrases: Sequence[bytes]) -> Iterator[bytes]:
    head = next(chunks)
    if _ARCHIVES.match(head):
        raise NotALogError("it is a binary archive: unpack it first")
    encoding = _wide_encoding(head)
    if encoding:
        decoded = codecs.iterdecode(itertools.chain([head], chunks), encoding, "replace")
        chunks = (text.encode() for text in decoded)
        head = next(chunks, b"")
    if head.startswith(codecs.BOM_UTF8):
        head = head[len(codecs.BOM_UTF8) :]
    if len(head) < CHUNK_SIZE // 4 and not head.strip():
        raise NotALogError("it is empty")
    if _is_binary(head, phrases):
        raise NotALogError("it is binary, not a text log")
    ends_lines_by_cr = b"\n" not in head and b"\r" in head and len(head) < CHUNK_SIZE
    yield head.replace(b"\r", b"\n") if ends_lines_by_cr else head
    yield from chunks


def read(path: str, phrases: Sequence[bytes]) -> Iterator[bytes]:
    """Yield the log's text, or raise InputError. One of the phrases proves an odd file a log."""
    try:
        if path == STDIN and sys.stdin is None:
            raise InputError("it is closed")
        with contextlib.ExitStack() as stack:
            stream = sys.stdin.buffer if path == STDIN else stack.enter_context(open(path, "rb"))
            size = os.fstat(stream.fileno()).st_size if stream.seekable() else None
            for chunk in _as_text(_unpacked(stream), phrases):
                progress.tell(path, stream.tell() if size else 0, size or None)
                yield chunk
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise InputError("its compressed data is cut short or damaged") from error
    except FileNotFoundError as error:
        raise InputError("it does not exist (no such file or directory)") from error
    except OSError as error:
        raise InputError(error.strerror or str(error)) from error
