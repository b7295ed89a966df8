"""Everything that the fork server assumes about the memory layout of CPython's objects.

No other file knows an offset in an object. The server is used only if why_unsupported() finds
nothing, and importing this file reads no memory.

To support a new Python, compare the structures below with its sources, raise NEWEST, and run
tests/workers on it.
"""

from __future__ import annotations

import array
import codecs
import collections
import ctypes
import encodings
import functools
import gc
import io
import os
import sys
import types
from typing import Any, Callable, NamedTuple, Tuple

from forkguard._job.workers.base import c_api
from forkguard._job.workers.base.c_api import POINTER, WORD, bytes_at

NEWEST = (3, 15)

_HEADER_SIZE = object.__basicsize__
_CLASS_OFFSET = _HEADER_SIZE - WORD  # ob_type
_HAS_DICT_VERSION = sys.version_info < (3, 13)  # ma_version_tag, which every change updates.
_HAS_GIL = "t" not in sys.abiflags


def _structure(*groups: tuple[Any, str]) -> Any:
    """Declare the first fields of an object, as groups of names that have the same C type."""
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    header = ("header", ctypes.c_char * _HEADER_SIZE)
    return type("Fields", (ctypes.Structure,), {"_fields_": [header, *fields]})


def _object_at(address: int | None) -> Any:
    return ctypes.cast(address, ctypes.py_object).value if address else None


# Memory that shows whether an object has changed, for libraries/detector.py.

Range = Tuple[int, bytes]  # An address, and a copy of the whole words that are there now.
_get_dict_pointer = c_api.function("_PyObject_GetDictPtr", POINTER, POINTER)


def _range(address: int, size: int = WORD) -> Range:
    return address, bytes_at(address, size).tobytes()


def fields_range(value: object) -> Range:
    """Cover the object's class and all its fields, such as slots, but not its reference count."""
    return _range(id(value) + _CLASS_OFFSET, (type(value).__basicsize__ - _CLASS_OFFSET) & -WORD)


def class_range(value: object) -> Range:
    return _range(id(value) + _CLASS_OFFSET)


def dict_pointer_range(value: object) -> Range:
    return _range(_get_dict_pointer(id(value)))


@functools.lru_cache(maxsize=None)
def _bases_offset() -> int:
    sample = type("Sample", (), {})
    words = bytes_at(id(sample), type.__basicsize__).cast("P").tolist()
    return words.index(id(sample.__bases__)) * WORD


def bases_range(kind: type) -> Range:
    return _range(id(kind) + _bases_offset())


def container_ranges(value: Any, base: type) -> list[Range] | None:
    """Return ranges of which one changes whenever the items do, or None if there are none.

    A later range may be read only while the first is unchanged.
    """
    if issubclass(base, dict):
        return [fields_range(value)] if _HAS_DICT_VERSION else None
    if base is set and _Set.from_address(id(value)).mask < _INLINE_SET_SLOTS:
        return [fields_range(value)]
    if base is not list or not _HAS_GIL:  # Another thread could free the items as C reads them.
        return None
    fields = fields_range(value)
    _, size, items = memoryview(fields[1]).cast("P")[:3]  # ob_type, ob_size, ob_item
    return [fields, (items, array.array("L", map(id, list.copy(value)[:size])).tobytes())]


_NULL, _FUNCTION_DICT_OFFSET = bytes(WORD), types.FunctionType.__dictoffset__


def function_has_dict(function: object) -> bool:
    """Avoids vars(), which would create a __dict__ for every function of a library."""
    return bytes_at(id(function) + _FUNCTION_DICT_OFFSET, WORD) != _NULL


def _check_objects() -> bool:
    class Sample:
        def method(self) -> None: ...

    instance, function = Sample(), Sample.method
    had_dict, attributes = function_has_dict(function), vars(instance)
    vars(function)
    samples: list[tuple[Any, Any]] = [
        ({"a": 1}, lambda it: it.update(a=2)),
        (collections.OrderedDict(a=1, b=2), lambda it: it.move_to_end("a")),
        ({1}, lambda it: it.symmetric_difference_update({1, 9})),
        ([1, 2], list.reverse),
    ]
    for container, change in samples:
        if ranges := container_ranges(container, type(container)):
            if not all(c_api.is_mapped(at) and bytes_at(at, len(it)) == it for at, it in ranges):
                return False
            change(container)
            if all(bytes_at(at, len(it)) == it for at, it in ranges):
                return False
    pointers = class_range(instance), dict_pointer_range(instance), bases_range(Sample)
    found = [int.from_bytes(word, sys.byteorder) for _, word in pointers]
    expected = [id(Sample), id(attributes), id(Sample.__bases__)]
    return found == expected and not had_dict and function_has_dict(function)


# Sets: Include/cpython/setobject.h. A slot of the table is two words, a member and its hash.

_Set = _structure(
    (ctypes.c_ssize_t, "fill used mask"), (POINTER, "table"), (ctypes.c_ssize_t, "hash finger")
)
_INLINE_SET_SLOTS = 8
_DELETED_HASH = -1
_deleted_member = POINTER.in_dll(ctypes.pythonapi, "_PySet_Dummy")
_allocate = c_api.function("PyMem_Calloc", POINTER, ctypes.c_size_t, ctypes.c_size_t)


def read_set_table(members: object) -> tuple[bytes, int]:
    """Return the hash table, which decides the order, and the slot at which pop() goes on."""
    fields = _Set.from_address(id(members))
    return bytes_at(fields.table, (fields.mask + 1) * 2 * WORD).tobytes(), fields.finger


def write_set_table(target: Any, members: list[object], table: bytes, finger: int) -> bool:
    """Give a new set of these members another process's table. Fail if their hashes differ here."""
    slots = memoryview(bytearray(table)).cast("l")
    filled = [slot for slot in range(0, len(slots), 2) if slots[slot]]
    used = [slot for slot in filled if slots[slot + 1] != _DELETED_HASH]
    fields, mask = _Set.from_address(id(target)), len(slots) // 2 - 1
    if fields.used != len(used) or [slots[slot + 1] for slot in used] != list(map(hash, members)):
        return False
    for slot in filled:
        slots[slot] = _deleted_member.value or 0
    for slot, member in zip(used, members):
        slots[slot] = id(member)  # The set owns a reference to it already.
    if mask > fields.mask:
        if not (larger := _allocate(len(table), 1)):
            raise MemoryError
        fields.table = larger
    fields.fill, fields.mask, fields.finger = len(filled), mask, finger
    bytes_at(fields.table, len(table))[:] = slots.cast("B")
    return True


def _check_sets() -> bool:
    sample = {2, 3, 5}
    sample.pop()
    fields = _Set.from_address(id(sample))
    found = fields.fill, fields.used, fields.mask + 1, fields.finger, fields.table
    if found != (3, 2, _INLINE_SET_SLOTS, 3, id(sample) + ctypes.sizeof(_Set)):
        return False
    slots = memoryview(read_set_table(sample)[0]).cast("l").tolist()
    return slots[4:10] == [_deleted_member.value, _DELETED_HASH, id(3), 3, 0, 0]


# functools.lru_cache: Modules/_functoolsmodule.c.

_LruCache = _structure(
    (POINTER, "previous next hash key result wrapper"),
    (ctypes.c_int, "typed"),
    (POINTER, "cache hits func"),
)
CachedFunction: type = type(functools.lru_cache(None)(dict))
CacheEntries = Tuple[Tuple[Any, Any, Any], ...]  # Arguments, keywords and result.


def cache_arguments(cached: Any) -> tuple[Any, int | None, bool]:
    """Return the function, maxsize and typed. A later decorator can replace __wrapped__."""
    fields = _LruCache.from_address(id(cached))
    return _object_at(fields.func), cached.cache_info().maxsize, bool(fields.typed)


def cache_table(cached: Any) -> dict[Any, Any]:
    return _object_at(_LruCache.from_address(id(cached)).cache)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=None)
def _keyword_mark() -> object:
    sample: Any = functools.lru_cache(None)(dict)
    sample(keyword=1)
    return next(iter(cache_table(sample)))[0]


def read_cache(cached: Any) -> CacheEntries:
    """Return the entries, oldest first."""
    _, maxsize, is_typed = cache_arguments(cached)
    pairs = list(cache_table(cached).items())
    if maxsize is not None and pairs:
        # The table holds the nodes of a linked list. The collector lists their keys and results.
        classes = id(type(pairs[0][1])), id(CachedFunction)
        listed = [it for it in gc.get_referents(cached) if id(it) not in classes]
        pairs = list(zip(listed[::2], listed[1::2]))[: len(pairs)]
    entries = []
    for key, result in pairs:
        # A key has the arguments, a mark, the keywords with their values, and if typed, classes.
        words: Any = key if type(key) is tuple else (key,)
        split = next((index for index, it in enumerate(words) if it is _keyword_mark()), None)
        named = () if split is None else words[split + 1 :]
        if split is None:
            split = len(words) // 2 if is_typed else len(words)
        elif is_typed:
            named = named[: (len(named) - split) // 3 * 2]
        entries.append((words[:split], tuple(zip(named[::2], named[1::2])), result))
    return tuple(entries)


def write_cache(cached: Any, entries: CacheEntries) -> None:
    """Call the cache for each entry, with a function in its place that returns the result."""

    def return_result(*_arguments: object, **_keywords: object) -> object:
        return result

    cached.cache_clear()
    fields = _LruCache.from_address(id(cached))
    function, fields.func = fields.func, id(return_result)
    try:
        for arguments, keywords, result in entries:  # noqa: B007
            cached(*arguments, **dict(keywords))
    finally:
        fields.func = function


def _check_caches() -> bool:
    for maxsize, is_typed in ((None, False), (4, True)):
        sample: Any = functools.lru_cache(maxsize, is_typed)(max)
        fields = _LruCache.from_address(id(sample))
        tables = [id(it) for it in gc.get_referents(sample) if type(it) is dict and not it]
        if (fields.func, fields.typed, [fields.cache]) != (id(max), is_typed, tables):
            return False
        sample("a"), sample(1, -2, key=abs)
        if read_cache(sample) != ((("a",), (), "a"), ((1, -2), (("key", abs),), -2)):
            return False
    return True


# Files: Modules/_io/bufferedio.c and textio.c. Python itself cannot look into their buffers
# without reading further, or waiting for a thread that is reading.

_Buffered = _structure(
    (POINTER, "raw"),
    (ctypes.c_int, "ok detached readable writable finalizing fast_closed_checks"),
    (ctypes.c_int64, "abs_pos"),
    (POINTER, "buffer"),
    (ctypes.c_int64, "pos raw_pos read_end write_pos write_end"),
    (POINTER, "lock owner"),
    (ctypes.c_ssize_t, "buffer_size"),
)
_Text = _structure(
    (ctypes.c_int, "ok detached"),
    (ctypes.c_ssize_t, "chunk_size"),
    (POINTER, "buffer encoding encoder decoder readnl errors writenl"),
    (ctypes.c_bool, "line_buffering write_through readuniversal readtranslate writetranslate"),
    (ctypes.c_bool, "seekable has_read1 telling finalizing"),
    (POINTER, "encodefunc"),
    (ctypes.c_bool, "encoding_start_of_stream"),
    (POINTER, "decoded_chars decoded_chars_used pending_bytes pending_bytes_count snapshot"),
    (ctypes.c_double, "b2cratio"),
)
_POSITIONS = ("abs_pos", "pos", "raw_pos", "read_end", "write_pos", "write_end")
_TEXT_OBJECTS = ("decoded_chars", "pending_bytes", "snapshot")
_TEXT_NUMBERS = (
    *("chunk_size", "telling", "encoding_start_of_stream", "decoded_chars_used"),
    *("pending_bytes_count", "b2cratio"),
)


def read_buffered(file: object) -> tuple[int, tuple[Any, ...]]:
    """Return the size of its buffer, and the state for write_buffered()."""
    fields = _Buffered.from_address(id(file))
    data = ctypes.string_at(fields.buffer, max(fields.read_end, fields.write_end, 0))
    return fields.buffer_size, (data, {name: getattr(fields, name) for name in _POSITIONS})


def write_buffered(file: object, state: tuple[Any, ...]) -> None:
    data, positions = state
    fields = _Buffered.from_address(id(file))
    ctypes.memmove(fields.buffer, data, len(data))
    for name, position in positions.items():
        setattr(fields, name, position)


def read_text(file: object) -> tuple[str | None, tuple[Any, ...]]:
    """Return its `newline` argument, and the state for write_text()."""
    fields = _Text.from_address(id(file))
    objects = {name: _object_at(getattr(fields, name)) for name in _TEXT_OBJECTS}
    numbers = {name: getattr(fields, name) for name in _TEXT_NUMBERS}
    coders = {name: _object_at(getattr(fields, name)) for name in ("encoder", "decoder")}
    coder_states = {name: coder.getstate() for name, coder in coders.items() if coder}
    return _object_at(fields.readnl), (objects, numbers, coder_states)


def write_text(file: object, state: tuple[Any, ...]) -> None:
    objects, numbers, coder_states = state
    fields = _Text.from_address(id(file))
    for name, value in objects.items():
        c_api.keep_alive(value)  # The field owns this reference.
        setattr(fields, name, None if value is None else id(value))
    for name, number in numbers.items():
        setattr(fields, name, number)
    for name, coder_state in coder_states.items():
        _object_at(getattr(fields, name)).setstate(coder_state)


def _check_files() -> bool:
    buffered = io.BufferedRandom(io.BytesIO(b"a\nbc\n"), 24)  # type: ignore[arg-type]
    text = io.TextIOWrapper(buffered, "utf-8", newline="\n")
    buffered.read(1)
    fields = _Buffered.from_address(id(buffered))
    positions = [getattr(fields, name) for name in _POSITIONS]
    if (fields.raw, fields.buffer_size, positions) != (id(buffered.raw), 24, [5, 1, 5, 5, 0, -1]):
        return False
    text.readline()
    fields = _Text.from_address(id(text))
    objects = fields.encoder, fields.decoder, fields.readnl, fields.decoded_chars, fields.snapshot
    numbers = fields.buffer, fields.telling, fields.decoded_chars_used, fields.b2cratio
    is_known = set(objects) <= set(map(id, gc.get_referents(text)))
    text.write("abc")
    return is_known and (*numbers, fields.pending_bytes_count) == (id(buffered), True, 1, 1.0, 3)


# The interpreter's private lists of fork hooks and codecs, which no API returns.


class Registries(NamedTuple):
    fork_hooks: dict[str, list[Callable[[], object]]]  # By os.register_at_fork()'s keywords.
    codec_searches: list[Any]
    codec_error_handlers: dict[str, Any]


@functools.lru_cache(maxsize=None)
def find_registries() -> Registries:
    """Search the heap for the containers that hold known members. It is faster early in a job."""
    markers = {when: lambda: None for when in ("before", "after_in_parent", "after_in_child")}
    os.register_at_fork(**markers)
    members = *markers.values(), encodings.search_function, codecs.strict_errors
    holders = gc.get_referrers(*members)

    def lists_with(member: object) -> list[Any]:
        return [it for it in holders if type(it) is list and id(member) in map(id, it)]

    if not lists_with(encodings.search_function) and gc.get_freeze_count():
        gc.unfreeze()  # The job has called gc.freeze(), which hides objects from the search.
        holders = gc.get_referrers(*members)
        gc.freeze()
    fork_hooks = {when: lists_with(marker)[0] for when, marker in markers.items()}
    for when, hooks in fork_hooks.items():
        hooks.remove(markers[when])
    handlers = [it for it in holders if type(it) is dict and "strict" in it]
    return Registries(fork_hooks, lists_with(encodings.search_function)[0], handlers[0])


@functools.lru_cache(maxsize=None)
def why_unsupported() -> str | None:
    """Check the version, and then each layout on a sample. No unchecked pointer is followed."""
    if sys.implementation.name != "cpython" or sys.version_info[:2] > NEWEST:
        return "it supports CPython up to {}.{}, not {}.{}".format(*NEWEST, *sys.version_info[:2])
    find_registries()
    checks = _check_sets, _check_objects, _check_caches, _check_files
    for name, check in zip(("sets", "objects", "caches", "files"), checks):
        if not check():
            return f"this build of Python has an unknown memory layout for {name}"
    return None
