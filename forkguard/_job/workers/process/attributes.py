"""What a forked child would inherit from the process and the interpreter."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import itertools
import os
import resource
import sys
import time
from typing import Any

_LIMITS = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})
_libm = ctypes.CDLL(None)  # Python links it.


def _umask() -> int | None:
    """os.umask() would change it for a moment, under the other threads."""
    with open("/proc/self/status", "rb") as file:
        _, found, rest = file.read().partition(b"Umask:")
    return int(rest.split()[0], 8) if found else None


def _directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _native_environment() -> dict[bytes, bytes]:
    """os.environ misses what os.putenv() and native code have set."""
    entries: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.pythonapi, "environ")
    words = itertools.takewhile(bool, entries) if entries else ()
    return {name: value for name, _, value in (it.partition(b"=") for it in words) if name}


def _floating_point() -> bytes:
    """The rounding mode, and whether denormal numbers are flushed to zero."""
    environment = ctypes.create_string_buffer(64)
    _libm.fegetenv(environment)
    return environment.raw


def _become(groups: list[int], group_ids: tuple[int, ...], user_ids: tuple[int, ...]) -> None:
    if groups != os.getgroups():
        os.setgroups(groups)
    if (group_ids, user_ids) != (os.getresgid(), os.getresuid()):
        os.setresgid(*group_ids)
        os.setresuid(*user_ids)


def capture() -> dict[str, Any]:
    return {
        "directory": _directory(),
        "environment": dict(os.environb),
        "path": [str(entry) for entry in sys.path],
        "native environment": _native_environment(),
        "floating point": _floating_point(),
        "user": (os.getgroups(), os.getresgid(), os.getresuid()),
        "umask": _umask(),
        "cpus": os.sched_getaffinity(0),
        "niceness": os.getpriority(os.PRIO_PROCESS, 0),
        "limits": {limit: resource.getrlimit(limit) for limit in _LIMITS},
        "recursion": sys.getrecursionlimit(),
        "blocked": _signal.pthread_sigmask(_signal.SIG_BLOCK, []),
        "streams": {
            name: {
                setting: getattr(stream, setting)
                for setting in ("encoding", "errors", "line_buffering", "write_through")
            }
            for name in ("__stdout__", "__stderr__")
            if hasattr(stream := getattr(sys, name), "write_through")
        },
    }


def restore(around: dict[str, Any]) -> None:
    if around["directory"]:
        os.chdir(around["directory"])
    for name in os.environb.keys() - around["environment"].keys():
        del os.environb[name]
    for name, value in around["environment"].items():
        if os.environb.get(name) != value:
            os.environb[name] = value
    native = _native_environment()
    for name in native.keys() - around["native environment"].keys():
        os.unsetenv(name)
    for name, value in around["native environment"].items() - native.items():
        os.putenv(name, value)
    time.tzset()
    sys.path[:] = around["path"]
    _libm.fesetenv(around["floating point"])
    sys.setrecursionlimit(around["recursion"])
    if around["umask"] is not None:
        os.umask(around["umask"])
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, around["cpus"])  # MPI may have bound the rank since.
        os.setpriority(os.PRIO_PROCESS, 0, around["niceness"])
    for limit, values in around["limits"].items():
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(limit, values)
    for name, settings in around["streams"].items():
        with contextlib.suppress(OSError, ValueError, AttributeError):
            getattr(sys, name).reconfigure(**settings)
    _become(*around["user"])


def let_signals_in(around: dict[str, Any]) -> None:
    _signal.pthread_sigmask(_signal.SIG_SETMASK, around["blocked"])
