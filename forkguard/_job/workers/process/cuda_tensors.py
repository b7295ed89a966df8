"""Makes a worker send its GPU tensors by value, if the rank had started CUDA.

torch would send a handle to the worker's own memory, which is freed when the worker exits. A forked
worker could not have used CUDA at all, so no job relies on that sharing.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from forkguard._job import imports, shim


def has_rank_started_cuda() -> bool:
    return "torch" in sys.modules and any(
        lost.runtime == "CUDA" for lost in shim.load().check().lost_threads
    )


def _rebuild(on_host: Any, device: Any, requires_grad: bool) -> Any:
    return on_host.to(device).requires_grad_(requires_grad)


def _reduce(original: Callable[[Any], Any], tensor: Any) -> Any:
    if not tensor.is_cuda:
        return original(tensor)
    return _rebuild, (tensor.detach().cpu(), tensor.device, tensor.requires_grad)


def _patch(torch: Any) -> None:
    from multiprocessing.reduction import ForkingPickler

    original = torch.multiprocessing.reductions.reduce_tensor
    ForkingPickler.register(torch.Tensor, functools.partial(_reduce, original))


def send_by_value() -> None:
    imports.after("torch", _patch)
