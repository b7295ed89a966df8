"""Under --stall-after, tells the shim of the calls that Horovod, torch.distributed and JAX make.

The hooks wrap the extension modules' own functions, below anything that a job imports by name or
that a compiler traces. Every Python process of the job imports this file, so each module of hooks
is imported only when its framework is.
"""

from __future__ import annotations

import sys

from forkguard._job import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_HOOKS = {
    "horovod.torch.mpi_ops": ("horovod", "hook_torch"),
    "horovod.tensorflow.mpi_ops": ("horovod", "hook_tensorflow"),
    "jax._src.distributed": ("jax", "hook"),
    "torch.distributed.distributed_c10d": ("torch_distributed", "hook"),
}
_is_enabled = False


def _hook_with(file: str, function: str) -> Callable[[Any], None]:
    def patch(module: Any) -> None:
        try:
            getattr(__import__(f"{__name__}.{file}", fromlist=[function]), function)(module)
        except Exception as error:  # An unknown release of the framework must still run.
            print(f"forkguard: cannot track calls in {module.__name__}: {error!r}", file=sys.stderr)

    return patch


def enable() -> None:
    global _is_enabled
    if not _is_enabled:
        _is_enabled = True
        for name, hook in _HOOKS.items():
            imports.after(name, _hook_with(*hook))
