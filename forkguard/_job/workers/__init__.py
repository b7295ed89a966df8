"""Workers from a fork server that starts before the fabric.

    rank ── link.py ──> server.py ── fork ──> worker.py
      └─ popen.py: descriptors, surroundings and a parcel (packing.py) ──^

pickler.py copies objects for the parcel, and libraries/ finds what has changed in libraries.

Every Python of a job may import this file, so it imports the others only when they are needed.
"""

from __future__ import annotations

import os
import sys

from forkguard._job import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PACKAGES = ("multiprocessing", "multiprocess")
_FABRIC_LIBRARIES = ("libfabric", "libmpi", "libibverbs", "libnccl-net", "libucp")
SLOW_TO_IMPORT = {
    *("cv2", "datasets", "h5py", "jax", "numpy", "pandas", "pyarrow", "scipy", "sklearn"),
    *("tensorflow", "torch", "torchaudio", "torchvision", "transformers"),
}

_is_enabled = False
_is_watching = False
_is_retired = False
_stock_defaults: list[tuple[Any, Any]] = []


def is_enabled() -> bool:
    return _is_enabled


def is_fabric_loaded() -> bool:
    try:
        with open("/proc/self/maps", errors="replace") as file:
            maps = file.read()
    except OSError:
        return False
    return any(f"/{name}" in maps for name in _FABRIC_LIBRARIES)


def start_server(*, is_late: bool = False) -> None:
    from forkguard._job.workers import link

    link.start_ahead(is_late=is_late)


def _is_only_looked_for() -> bool:
    """Libraries ask importlib.util.find_spec() what is installed, and may never import it."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "_find_spec":
        frame = frame.f_back
    return not frame.f_back or frame.f_back.f_code.co_name != "_find_and_load_unlocked"


def _before_import(name: str) -> None:
    if not _is_enabled:
        return
    if imports.starts_fabric(name):
        start_server()
    elif name in SLOW_TO_IMPORT and not _is_only_looked_for():
        link = sys.modules.get(f"{__name__}.link")
        if link and hasattr(link, "import_alongside"):
            link.import_alongside(name)


def _watch_ctypes(ctypes: Any) -> None:
    stock = ctypes._dlopen

    def dlopen(path: object, *mode: int) -> object:
        if _is_enabled and any(name in os.path.basename(str(path)) for name in _FABRIC_LIBRARIES):
            start_server()
        return stock(path, *mode)

    ctypes._dlopen = dlopen


def _serve_forks(popen_fork: Any) -> None:
    stock = popen_fork.Popen
    create = stock.__new__

    def choose(cls: type, process: object) -> object:
        # The classes of spawn and forkserver derive from this one.
        if cls is not stock or not _is_enabled:
            return create(cls)
        from forkguard._job.workers.popen import ServedPopen

        return ServedPopen(process, popen_fork.__package__)

    stock.__new__ = staticmethod(choose)


def _share_locks(synchronize: Any) -> None:
    from forkguard._job.workers import locks

    locks.patch(synchronize)


def _default_to_fork(context: Any) -> None:
    """From 3.14 the default is the stock forkserver, which runs __main__ again."""
    if _is_enabled:
        default = context._default_context
        _stock_defaults.append((default, default._default_context))
        default._default_context = context._concrete_contexts["fork"]


def enable() -> None:
    global _is_enabled, _is_watching
    if _is_enabled or _is_retired:
        return
    _is_enabled = True
    if not _is_watching:
        _is_watching = True
        imports.watch(_before_import)
        imports.after("ctypes", _watch_ctypes)
        for package in PACKAGES:
            imports.after(f"{package}.popen_fork", _serve_forks)
            imports.after(f"{package}.synchronize", _share_locks)
    for package in PACKAGES:
        imports.after(f"{package}.context", _default_to_fork)
    if is_fabric_loaded():
        start_server(is_late=True)


def enable_for_run() -> None:
    """Called as the hooks start, and again when a fabric loads. It never undoes a disable()."""
    if not _is_watching:
        enable()
    elif _is_enabled and is_fabric_loaded():
        start_server()


def disable() -> None:
    """Fork new workers again. The server stays for those that it has, and for a later enable()."""
    global _is_enabled
    _is_enabled = False
    while _stock_defaults:
        default, stock = _stock_defaults.pop()
        default._default_context = stock


def retire() -> None:
    """In the server: it and its workers hold no fabric, so they fork for real."""
    global _is_enabled, _is_retired
    _is_enabled, _is_retired = False, True
