"""For --assume: makes this Python fork where the cluster's would, and hooks torch's start.

Every Python of such a job imports this file, so it imports little.
"""

from __future__ import annotations

import sys

from forkguard._job import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_is_enabled = False


def _begin_hazard(cause: bytes) -> None:
    import ctypes

    ctypes.PyDLL(None).forkguard_begin_hazard(cause)


def _hook_torch(c10d: Any) -> None:
    import functools

    original = c10d._update_default_pg  # A job may have imported init_process_group by name.

    @functools.wraps(original)
    def update(group: object) -> None:
        original(group)
        if group is not None:
            _begin_hazard(b"init_process_group")

    c10d._update_default_pg = update
    if c10d.is_initialized():
        _begin_hazard(b"init_process_group")


def _avoid_posix_spawn(subprocess: Any) -> None:
    """From 3.13 subprocess may use posix_spawn, which bypasses the shim's fork_exec wrapper."""
    subprocess._HAVE_POSIX_SPAWN_CLOSEFROM = False


def _default_to_fork(context: Any) -> None:
    context._default_context._default_context = context._concrete_contexts["fork"]


def enable(assumed: str) -> None:
    """`assumed` is the profile, encoded as for the shim."""
    global _is_enabled
    if _is_enabled:
        return
    _is_enabled = True
    minor = int(assumed.partition("python:")[2].partition(" ")[0])
    imports.after("torch.distributed.distributed_c10d", _hook_torch)
    if minor < 10 and sys.version_info >= (3, 13):
        imports.after("subprocess", _avoid_posix_spawn)
    if minor < 14 and sys.version_info >= (3, 14):
        imports.after("multiprocessing.context", _default_to_fork)
