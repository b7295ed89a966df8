"""Gives a worker the process attributes that a forked child would inherit from the rank."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import resource
import sys
import time
from typing import Any, Callable

from forkguard._job.workers.base.c_api import libc

_LIMITS = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})
_STREAM_SETTINGS = ("encoding", "errors", "line_buffering", "write_through")


def _get_umask() -> int | None:
    """os.umask() would change it for a moment, while other threads create files."""
    with open("/proc/self/status", "rb") as file:
        _, found, rest = file.read().partition(b"Umask:")
    return int(rest.split()[0], 8) if found else None


def _get_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # It has been deleted.
        return f"/proc/{os.getpid()}/cwd"


def _get_native_environment() -> dict[bytes, bytes]:
    """os.environ misses what os.putenv() and native code have set."""
    entries: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ")
    words = itertools.takewhile(bool, entries) if entries else ()
    return {name: value for name, _, value in (it.partition(b"=") for it in words) if name}


def _update(now: dict[bytes, bytes], wanted: dict[bytes, bytes], put: Any, remove: Any) -> None:
    for name in now.keys() - wanted.keys():
        remove(name)
    for name, value in wanted.items():
        if now.get(name) != value:
            put(name, value)


def _get_floating_point_mode() -> bytes:
    """The rounding mode, and whether denormal numbers are flushed to zero."""
    environment = ctypes.create_string_buffer(64)
    libc.fegetenv(environment)
    return environment.raw


def _set_user(groups: list[int], group_ids: tuple[int, ...], user_ids: tuple[int, ...]) -> None:
    if groups != os.getgroups():
        os.setgroups(groups)
    if (group_ids, user_ids) != (os.getresgid(), os.getresuid()):
        os.setresgid(*group_ids)
        os.setresuid(*user_ids)


def _if_allowed(function: Callable[..., object], *arguments: object, **keywords: object) -> None:
    with contextlib.suppress(OSError, ValueError):
        function(*arguments, **keywords)


def capture() -> dict[str, Any]:
    return {
        "directory": _get_directory(),
        "environment": dict(os.environb),
        "native environment": _get_native_environment(),
        "path": [str(entry) for entry in sys.path],
        "floating point": _get_floating_point_mode(),
        "user": (os.getgroups(), os.getresgid(), os.getresuid()),
        "umask": _get_umask(),
        "process group": os.getpgrp(),
        "cpus": os.sched_getaffinity(0),
        "niceness": os.getpriority(os.PRIO_PROCESS, 0),
        "limits": {limit: resource.getrlimit(limit) for limit in _LIMITS},
        "recursion": sys.getrecursionlimit(),
        "streams": {
            name: {setting: getattr(stream, setting) for setting in _STREAM_SETTINGS}
            for name in ("__stdout__", "__stderr__")
            if hasattr(stream := getattr(sys, name), "write_through")
        },
    }


def restore(rank: dict[str, Any]) -> None:
    os.chdir(rank["directory"])
    _update(dict(os.environb), rank["environment"], os.environb.__setitem__, os.environb.pop)
    _update(_get_native_environment(), rank["native environment"], os.putenv, os.unsetenv)
    time.tzset()
    sys.path[:] = rank["path"]
    libc.fesetenv(rank["floating point"])
    sys.setrecursionlimit(rank["recursion"])
    if rank["umask"] is not None:
        os.umask(rank["umask"])
    _if_allowed(os.setpgid, 0, rank["process group"])
    _if_allowed(os.sched_setaffinity, 0, rank["cpus"])
    _if_allowed(os.setpriority, os.PRIO_PROCESS, 0, rank["niceness"])
    for limit, values in rank["limits"].items():
        _if_allowed(resource.setrlimit, limit, values)
    for name, settings in rank["streams"].items():
        if reconfigure := getattr(getattr(sys, name), "reconfigure", None):
            _if_allowed(reconfigure, **settings)
    _set_user(*rank["user"])
