"""Starts an MPI as a job of one rank. Call this only in a probe process."""

from __future__ import annotations

import ctypes
import os
import re

import psutil

from forkguard.diagnosis.host.probe_process import Send
from forkguard.errors import ForkguardError

_THREAD_MULTIPLE = 3  # What mpi4py and Horovod ask for.
_VERSION = re.compile(r"(Open MPI|\w*(?:MPICH|MVAPICH)\w*|Intel\(R\) MPI)\D*(\d[\w.]*)")
_COMPONENT = re.compile(r"/mca_(pml|mtl|btl)_(\w+)\.so")
_LAYERS = {"/libfabric": "libfabric (loaded)", "/libucp": "UCX (loaded)"}


def load(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path, os.RTLD_GLOBAL | os.RTLD_LAZY)
    except OSError as error:
        raise ForkguardError(f"it cannot be loaded: {error}") from None


def _description(library: ctypes.CDLL) -> str:
    text = ctypes.create_string_buffer(1 << 16)
    if hasattr(library, "MPI_Get_library_version"):
        library.MPI_Get_library_version(text, ctypes.byref(ctypes.c_int()))
    return text.value.decode(errors="replace")


def _transports(description: str) -> list[str]:
    """Open MPI keeps only the components that it uses loaded. MPICH's version names its device."""
    maps = "\n".join(mapping.path for mapping in psutil.Process().memory_maps())
    components = sorted({"/".join(found) for found in _COMPONENT.findall(maps)})
    devices = re.findall(r"Device:\s*(\S+)", description)
    return [*components, *devices, *(title for name, title in _LAYERS.items() if name in maps)]


def start(path: str, send: Send) -> None:
    library = load(path)
    description = _description(library)
    version = _VERSION.search(description)
    send(version=f"{version[1]} {version[2]}" if version else None)
    status = library.MPI_Init_thread(None, None, _THREAD_MULTIPLE, ctypes.byref(ctypes.c_int()))
    if status:
        raise ForkguardError(f"MPI_Init_thread returned {status}")
    send(started=_transports(description))
