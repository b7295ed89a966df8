"""Which parts of the libraries' state belong to a process, and so stay as the worker has them."""

from __future__ import annotations

import functools
import sys
from typing import Any, Iterator

from forkguard._job.workers import PACKAGES

# Of these, only the job's own monkeypatches are carried.
_PER_PROCESS_MODULES = {
    *("forkguard", "sitecustomize", "mpi4py", "horovod", *PACKAGES),
    *("threading", "concurrent", "asyncio", "_asyncio", "weakref", "_weakrefset", "linecache"),
    *("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"),
    # Devices and compilers, whose state is half native. A worker starts its own.
    *("torch.cuda", "torch.xpu", "torch.mtia", "torch._dynamo", "torch._inductor", "triton"),
    *("jax", "jaxlib", "tensorflow", "cupy", "numba", "llvmlite"),
    "torch.multiprocessing.reductions",  # It keeps native pointers.
}
_CARRIED_PARTS = {"numba.core.config", *(f"{package}.reduction" for package in PACKAGES)}
# Programs that run the job, and hold their whole session.
_HOSTS = {
    *("_pytest", "pluggy", "xdist", "execnet", "coverage", "debugpy", "pydevd", "_pydevd_bundle"),
    *("IPython", "ipykernel", "jupyter_client", "traitlets", "tornado"),
}
_PER_PROCESS_NAMES = {
    "sys": ("stdin", "last_type", "last_value", "last_traceback", "last_exc", "orig_argv"),
}
_PER_PROCESS_OBJECTS = {
    "sys": ("modules", "path", "path_importer_cache", "__stdin__", "__stdout__", "__stderr__"),
    "inspect": ("modulesbyfile", "_filesbymodname"),
    "os": ("environ", "environb"),
    "posix": ("environ",),
    "re": ("_cache", "_cache2"),
    "subprocess": ("_active",),
    "torch": ("default_generator",),
}
# What the import system, the warnings module and forkguard's hooks write into any module.
_BOOKKEEPING = ("__builtins__", "__loader__", "__spec__", "__cached__", "__warningregistry__")


def is_host(module: object) -> bool:
    return type(module) is str and module.partition(".")[0] in _HOSTS


@functools.lru_cache(maxsize=None)
def _is_per_process(module: str) -> bool:
    if module in _CARRIED_PARTS:
        return False
    parent = module.rpartition(".")[0]
    is_listed = module in _PER_PROCESS_MODULES or module in _HOSTS or module.startswith("_cython_")
    return is_listed or (bool(parent) and _is_per_process(parent))


def is_per_process(module: object) -> bool:
    return type(module) is str and _is_per_process(module)


def per_process_objects() -> Iterator[tuple[object, str, str]]:
    """Yield each with the module and the name under which a worker has its own."""
    for module, names in _PER_PROCESS_OBJECTS.items():
        members: dict[str, Any] = getattr(sys.modules.get(module), "__dict__", {})
        for name in names:
            if members.get(name) is not None:
                yield members[name], module, "stdin" if name == "__stdin__" else name


def ignored_names(module: str) -> tuple[str, ...]:
    return _BOOKKEEPING + _PER_PROCESS_OBJECTS.get(module, ()) + _PER_PROCESS_NAMES.get(module, ())
