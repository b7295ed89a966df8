"""Lets a lock of the fork context reach a process that is no child of its maker.

Such a lock loses its name at once, so that nothing stays in /dev/shm after a kill. We keep a
descriptor of its file, and a worker maps that.
"""

from __future__ import annotations

import _multiprocessing  # type: ignore[import-not-found]
import mmap
import os
import types
from typing import Any

from forkguard._job import workers

_native: Any = _multiprocessing
_mappings: list[object] = []


class SharedSemaphore:
    """A wrapper, because a subclass of the native type crashes Python 3.8."""

    name = None  # Or multiprocessing would start its resource tracker to unlink it.

    def __init__(self, native: Any, descriptor: int) -> None:
        self._native = native
        self.descriptor = descriptor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def __enter__(self) -> Any:
        return self._native.__enter__()

    def __exit__(self, *exception: object) -> Any:
        return self._native.__exit__(*exception)

    def __del__(self, close: Any = os.close) -> None:
        try:  # noqa: SIM105 (contextlib may be gone at shutdown)
            close(self.descriptor)
        except OSError:
            pass

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self.descriptor, self.kind, self.maxvalue)


def _attach(descriptor: int, kind: int, maxvalue: int) -> Any:
    import ctypes

    memory = ctypes.c_char.from_buffer(mmap.mmap(descriptor, 0))
    _mappings.append(memory)
    return _native.SemLock._rebuild(ctypes.addressof(memory), kind, maxvalue, None)


class _Factory:
    def __getattr__(self, name: str) -> Any:
        return getattr(_native.SemLock, name)

    def __call__(self, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
        if not unlink or not workers.is_enabled():
            return _native.SemLock(kind, value, maxvalue, name, unlink)
        semaphore = _native.SemLock(kind, value, maxvalue, name, False)
        try:
            descriptor = os.open(f"/dev/shm/sem.{name.lstrip('/')}", os.O_RDWR)
        finally:
            _native.sem_unlink(name)
        return SharedSemaphore(semaphore, descriptor)


def patch(synchronize: Any) -> None:
    members = {**vars(synchronize._multiprocessing), "SemLock": _Factory()}
    synchronize._multiprocessing = types.SimpleNamespace(**members)
