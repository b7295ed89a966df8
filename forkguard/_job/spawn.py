"""Translates a call of _posixsubprocess.fork_exec for the shim's spawn (csrc/cures/spawn.c).

The names of its parameters come from csrc/stacks/python/versions.c.
"""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any, Iterable, Mapping

from forkguard._job.shim import Shim

_REPORTS_CHDIR_ERRORS = sys.version_info >= (3, 12, 2) or (3, 11, 8) <= sys.version_info < (3, 12)

_Strings = ctypes.POINTER(ctypes.c_char_p)
_Number = ctypes.c_int64


class _Request(ctypes.Structure):
    _fields_ = (
        *((name, _Strings) for name in ("arguments", "executables", "environment")),
        ("directory", ctypes.c_char_p),
        ("directory_failure", ctypes.c_char_p),
        ("kept", ctypes.POINTER(ctypes.c_int)),
        ("groups", ctypes.POINTER(ctypes.c_uint)),
        ("kept_count", _Number),
        ("group_count", _Number),
        ("streams", _Number * 3),
        ("parents_ends", _Number * 4),
        ("error_pipe", _Number),
        *((name, _Number) for name in ("closes_others", "restores_signals", "starts_session")),
        *((name, _Number) for name in ("process_group", "user", "group", "umask")),
    )


def _strings(words: Iterable[Any] | None) -> Any:
    if words is None:
        return None
    encoded = [os.fsencode(word) for word in words]
    return (ctypes.c_char_p * (len(encoded) + 1))(*encoded)


def _number(value: int | None) -> int:
    return -1 if value is None else value


def spawn(shim: Shim, call: Mapping[str, Any]) -> int:
    """Start the child and return its pid. The real fork_exec has validated the arguments."""
    groups = call.get("extra_groups")
    request = _Request(
        arguments=_strings(call["args"]),
        executables=_strings(call["executable_list"]),
        environment=_strings(call["env"]),
        directory=None if call["cwd"] is None else os.fsencode(call["cwd"]),
        directory_failure=b"noexec:chdir" if _REPORTS_CHDIR_ERRORS else b"noexec",
        kept=(ctypes.c_int * len(call["pass_fds"]))(*call["pass_fds"]),
        kept_count=len(call["pass_fds"]),
        groups=(ctypes.c_uint * len(groups or ()))(*groups or ()),
        group_count=-1 if groups is None else len(groups),
        streams=(call["p2cread"], call["c2pwrite"], call["errwrite"]),
        parents_ends=(call["p2cwrite"], call["c2pread"], call["errread"], call["errpipe_read"]),
        error_pipe=call["errpipe_write"],
        closes_others=bool(call["close_fds"]),
        restores_signals=bool(call["restore_signals"]),
        starts_session=bool(call["call_setsid"]),
        process_group=_number(call.get("pgid_to_set")),
        user=_number(call.get("uid")),
        group=_number(call.get("gid")),
        umask=_number(call.get("child_umask")),
    )
    child = shim.spawn(request)
    if child < 0:
        raise OSError(-child, os.strerror(-child))
    return child
