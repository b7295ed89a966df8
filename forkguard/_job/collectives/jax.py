"""A hook for JAX's start. Its collectives are seen in the native stack, or through NCCL."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from forkguard._job.collectives import recorder


def hook(distributed: Any) -> None:
    def start(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> recorder.Call:
        given = {**dict(zip(("num_processes", "process_id"), arguments[2:])), **keywords}
        recorder.set_rank("jax", given.get("process_id") or 0, given.get("num_processes") or 0)
        return recorder.Call(recorder.pinned("jax.distributed.initialize"), recorder.START)

    def learn_rank() -> None:
        state = distributed.global_state
        recorder.set_rank("jax", state.process_id, state.num_processes)

    recorder.track(distributed.State, "initialize", start, learn_rank)
