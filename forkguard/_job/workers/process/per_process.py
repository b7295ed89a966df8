"""Lists the library state that belongs to one process. A worker keeps its own, not the rank's."""

from __future__ import annotations

import functools
import sys
from typing import Any, Iterator

from forkguard._job.workers.base.introspection import per_class
from forkguard._job.workers.base.packages import MULTIPROCESSING, package_of

# Programs that run the job: test runners, debuggers and notebooks.
_RUNNERS = {
    *("_pytest", "pluggy", "xdist", "execnet", "coverage", "debugpy", "pydevd", "_pydevd_bundle"),
    *("IPython", "ipykernel", "jupyter_client", "traitlets", "tornado"),
}
# Instances of these refer to a runner's whole session, so they are never copied.
SESSION_CLASSES = {"_pytest.config.Config", "IPython.core.interactiveshell.InteractiveShell"}

# In these modules and their submodules, only the job's monkeypatches are copied.
_MODULES = {
    *("forkguard", "sitecustomize", "mpi4py", "horovod", *MULTIPROCESSING, *_RUNNERS),
    *("threading", "concurrent", "asyncio", "_asyncio", "weakref", "_weakrefset", "linecache"),
    *("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"),
    # Devices and compilers, whose state is partly native.
    *("torch.cuda", "torch.xpu", "torch.mtia", "torch._dynamo", "torch._inductor", "triton"),
    *("jax", "jaxlib", "tensorflow", "cupy", "numba", "llvmlite"),
    "torch.multiprocessing.reductions",  # It keeps native pointers.
}
_COPIED_SUBMODULES = {"numba.core.config", *(f"{package}.reduction" for package in MULTIPROCESSING)}

# A reference to one of these objects becomes a reference to the worker's own.
_OBJECTS = {
    "sys": ("modules", "path", "path_importer_cache", "__stdin__", "__stdout__", "__stderr__"),
    "inspect": ("modulesbyfile", "_filesbymodname"),
    "os": ("environ", "environb"),
    "posix": ("environ",),
    "re": ("_cache", "_cache2"),
    "subprocess": ("_active",),
    "torch": ("default_generator",),
}
_VARIABLES = {
    "sys": ("stdin", "last_type", "last_value", "last_traceback", "last_exc", "orig_argv"),
}
# The import system and the warnings module write these into any module.
_BOOKKEEPING = ("__builtins__", "__loader__", "__spec__", "__cached__", "__warningregistry__")


@per_class
def is_runner_class(kind: type) -> bool:
    return package_of(kind.__module__) in _RUNNERS


@functools.lru_cache(maxsize=None)
def _includes(module: str) -> bool:
    if not module or module in _COPIED_SUBMODULES:
        return False
    is_listed = module in _MODULES or module.startswith("_cython_")
    return is_listed or _includes(module.rpartition(".")[0])


def includes(module: object) -> bool:
    return type(module) is str and _includes(module)


def objects() -> Iterator[tuple[object, str, str]]:
    """Yield each object, with the module and the name under which a worker has its own."""
    for module, names in _OBJECTS.items():
        members: dict[str, Any] = getattr(sys.modules.get(module), "__dict__", {})
        for name in names:
            if members.get(name) is not None:
                yield members[name], module, "stdin" if name == "__stdin__" else name


def variables(module: str) -> tuple[str, ...]:
    return _BOOKKEEPING + _OBJECTS.get(module, ()) + _VARIABLES.get(module, ())
