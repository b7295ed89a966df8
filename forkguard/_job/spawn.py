"""Hands a call of _posixsubprocess.fork_exec to the shim's spawn (csrc/cures/spawn.c).

That function is private and its parameters change by release, so only this module knows them.
"""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any, Iterable, Sequence

from forkguard._job.shim import Shim

_COMMON = (
    *("args", "executables", "close_fds", "kept", "cwd", "env"),
    *("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"),
    *("errpipe_read", "errpipe_write", "restore_signals", "start_new_session"),
)
_IDENTITY = ("gid", "groups", "uid", "umask")

# By the number of arguments: 3.8; 3.9 and 3.10; from 3.14; 3.11 to 3.13.
_PARAMETERS = {
    17: (*_COMMON, "preexec_fn"),
    21: (*_COMMON, *_IDENTITY, "preexec_fn"),
    22: (*_COMMON, "process_group", *_IDENTITY, "preexec_fn"),
    23: (*_COMMON, "process_group", *_IDENTITY, "preexec_fn", "allow_vfork"),
}

_NAMES_FAILED_CHDIR = sys.version_info >= (3, 12, 2) or (3, 11, 8) <= sys.version_info < (3, 12)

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


def spawn(shim: Shim, arguments: Sequence[Any]) -> int:
    """Start the child of a call that the real fork_exec has already checked."""
    call = dict(zip(_PARAMETERS[len(arguments)], arguments))
    groups = call.get("groups")
    request = _Request(
        arguments=_strings(call["args"]),
        executables=_strings(call["executables"]),
        environment=_strings(call["env"]),
        directory=None if call["cwd"] is None else os.fsencode(call["cwd"]),
        directory_failure=b"noexec:chdir" if _NAMES_FAILED_CHDIR else b"noexec",
        kept=(ctypes.c_int * len(call["kept"]))(*call["kept"]),
        kept_count=len(call["kept"]),
        groups=(ctypes.c_uint * len(groups or ()))(*groups or ()),
        group_count=-1 if groups is None else len(groups),
        streams=(call["p2cread"], call["c2pwrite"], call["errwrite"]),
        parents_ends=(call["p2cwrite"], call["c2pread"], call["errread"], call["errpipe_read"]),
        error_pipe=call["errpipe_write"],
        closes_others=bool(call["close_fds"]),
        restores_signals=bool(call["restore_signals"]),
        starts_session=bool(call["start_new_session"]),
        process_group=_number(call.get("process_group")),
        user=_number(call.get("uid")),
        group=_number(call.get("gid")),
        umask=_number(call.get("umask")),
    )
    child = shim.spawn(request)
    if child < 0:
        raise OSError(-child, os.strerror(-child))
    return child
