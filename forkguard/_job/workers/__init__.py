"""Starts multiprocessing's workers from a fork server that was started before the fabric.

The "rank" is the process that wants a worker. Each sub-package imports only those below it:

    server/      the server, the rank's connection to it, and the start of a worker
    libraries/   finds the rank's changes to installed libraries, and repeats them in a worker
    pickling/    copies the job's own objects
    process/     process attributes, modules, fork hooks and locks
    base/        helpers, and in cpython.py all that depends on CPython's memory layout

Every Python of a job may import this file, so it imports the others only when they are needed.
"""

from __future__ import annotations

import os
import sys

from forkguard._job import imports
from forkguard._job.workers.base.packages import MULTIPROCESSING
from forkguard._util import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FABRIC_LIBRARIES = ("libfabric", "libmpi", "libibverbs", "libnccl-net", "libucp")
SLOW_TO_IMPORT = {
    *("cv2", "datasets", "h5py", "jax", "numpy", "pandas", "pyarrow", "scipy", "sklearn"),
    *("tensorflow", "torch", "torchaudio", "torchvision", "transformers"),
}

_is_enabled = False
_is_hooked = False
_is_server = False
_original_defaults: list[tuple[Any, Any]] = []
_said: set[str] = set()


def is_enabled() -> bool:
    return _is_enabled


def is_fabric_loaded() -> bool:
    maps = os.fsdecode(files.read("/proc/self/maps"))
    return any(f"/{name}" in maps for name in _FABRIC_LIBRARIES)


def say_once(message: str) -> None:
    from forkguard._job import shim

    if message not in _said:
        _said.add(message)
        shim.load().say(message)


def _why_unsupported() -> str | None:
    try:
        from forkguard._job.workers.base import cpython

        return cpython.why_unsupported()
    except Exception as error:  # For example, a symbol is missing.
        return f"checking this Python raised {error!r}"


def start_server(*, warn_if_late: bool = False) -> None:
    if not _why_unsupported():
        from forkguard._job.workers.server import client

        client.start_early(warn_if_late=warn_if_late)


def _is_real_import() -> bool:
    """Libraries call importlib.util.find_spec() to see what is installed, and import nothing."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "_find_spec":
        frame = frame.f_back
    return bool(frame.f_back) and frame.f_back.f_code.co_name == "_find_and_load_unlocked"


def _before_import(name: str) -> None:
    if not _is_enabled:
        return
    if imports.starts_fabric(name):
        start_server()
    elif name in SLOW_TO_IMPORT and _is_real_import():
        client = sys.modules.get(f"{__name__}.server.client")
        if client and hasattr(client, "import_in_parallel"):  # It may be half imported.
            client.import_in_parallel(name)


def _patch_ctypes(ctypes: Any) -> None:
    original = ctypes._dlopen

    def dlopen(path: object, *mode: int) -> object:
        if _is_enabled and any(name in os.path.basename(str(path)) for name in _FABRIC_LIBRARIES):
            start_server()
        return original(path, *mode)

    ctypes._dlopen = dlopen


def _allow_only_safe_fork(reason: str) -> None:
    from forkguard._job import shim
    from forkguard.errors import NotCarriedError

    problem = f"the fork server cannot run on this Python ({reason})"
    if shim.load().check().fabric_verdict not in ("safe", "unknown"):
        raise NotCarriedError(
            f"{problem}, and a fork is dangerous here. Upgrade forkguard, use another Python, "
            "or start the workers before the fabric."
        )
    say_once(f"{problem}, so workers are forked as usual")


def _patch_popen(popen_fork: Any) -> None:
    original = popen_fork.Popen
    create = original.__new__

    def new_popen(cls: type, process: object) -> object:
        # The classes of spawn and forkserver derive from this one.
        if cls is not original or not _is_enabled:
            return create(cls)
        if reason := _why_unsupported():
            _allow_only_safe_fork(reason)
            return create(cls)
        from forkguard._job.workers.server import popen

        return create(popen.subclass(original))

    original.__new__ = staticmethod(new_popen)


def _patch_locks(synchronize: Any) -> None:
    if not _why_unsupported():
        from forkguard._job.workers.process import semaphores

        semaphores.patch(synchronize, is_enabled)


def _default_to_fork(context: Any) -> None:
    """From Python 3.14 the default is `forkserver`, which runs __main__ again."""
    if _is_enabled and not _why_unsupported():
        default = context._default_context
        _original_defaults.append((default, default._default_context))
        default._default_context = context._concrete_contexts["fork"]


def enable() -> None:
    global _is_enabled, _is_hooked
    if _is_enabled or _is_server:
        return
    _is_enabled = True
    if not _is_hooked:
        _is_hooked = True
        imports.watch(_before_import)
        imports.after("ctypes", _patch_ctypes)
        for package in MULTIPROCESSING:
            imports.after(f"{package}.popen_fork", _patch_popen)
            imports.after(f"{package}.synchronize", _patch_locks)
    for package in MULTIPROCESSING:
        imports.after(f"{package}.context", _default_to_fork)
    if is_fabric_loaded():
        start_server(warn_if_late=True)


def enable_for_run() -> None:
    """Called as the hooks start, and again when a fabric loads. It never undoes a disable()."""
    if not _is_hooked:
        enable()
    elif _is_enabled and is_fabric_loaded():
        start_server()


def disable() -> None:
    """Fork new workers again. The server stays, for its workers and for a later enable()."""
    global _is_enabled
    _is_enabled = False
    while _original_defaults:
        default, original = _original_defaults.pop()
        default._default_context = original


def disable_for_good() -> None:
    """In the server: it and its workers hold no fabric, so they can fork."""
    global _is_enabled, _is_server
    _is_enabled, _is_server = False, True
