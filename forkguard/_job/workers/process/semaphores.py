"""Lets a multiprocessing lock of the fork context reach a process that is not a forked child.

multiprocessing unlinks such a semaphore at once, so that a kill leaves nothing in /dev/shm. We
open its file first, and a worker maps that descriptor.
"""

from __future__ import annotations

import _multiprocessing  # type: ignore[import-not-found]
import ctypes
import mmap
import os
import types
from typing import Any, Callable

from forkguard._job.workers.base import c_api

_native: Any = _multiprocessing


class SharedSemaphore:
    """A wrapper, because a subclass of the native type crashes Python 3.8."""

    name = None  # With a name, multiprocessing would start its resource tracker to unlink it.

    def __init__(self, native: Any, descriptor: int) -> None:
        self._native = native
        self._descriptor = descriptor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def __enter__(self) -> Any:
        return self._native.__enter__()

    def __exit__(self, *exception: object) -> Any:
        return self._native.__exit__(*exception)

    def __del__(self, close: Any = os.close) -> None:
        try:  # noqa: SIM105 (contextlib may be gone at shutdown)
            close(self._descriptor)
        except OSError:
            pass

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self._descriptor, self.kind, self.maxvalue)


def _attach(descriptor: int, kind: int, maxvalue: int) -> Any:
    memory = ctypes.c_char.from_buffer(mmap.mmap(descriptor, 0))
    c_api.keep_alive(memory)
    return _native.SemLock._rebuild(ctypes.addressof(memory), kind, maxvalue, None)


class _SemLockFactory:
    def __init__(self, is_enabled: Callable[[], bool]) -> None:
        self._is_enabled = is_enabled

    def __getattr__(self, name: str) -> Any:
        return getattr(_native.SemLock, name)

    def __call__(self, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
        if not unlink or not self._is_enabled():
            return _native.SemLock(kind, value, maxvalue, name, unlink)
        semaphore = _native.SemLock(kind, value, maxvalue, name, False)
        try:
            descriptor = os.open(f"/dev/shm/sem.{name.lstrip('/')}", os.O_RDWR)
        finally:
            _native.sem_unlink(name)
        return SharedSemaphore(semaphore, descriptor)


def patch(synchronize: Any, is_enabled: Callable[[], bool]) -> None:
    members = {**vars(synchronize._multiprocessing), "SemLock": _SemLockFactory(is_enabled)}
    synchronize._multiprocessing = types.SimpleNamespace(**members)
