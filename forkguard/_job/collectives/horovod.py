"""Hooks for Horovod. The shim itself sees it start and shut down."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, Mapping

from forkguard._job.collectives.recorder import Step, join_group, lasting, record

_OPERATION = "(?:grouped_)?(?:allreduce|allgather|broadcast|alltoall|reducescatter)|join|barrier"
_MOST_PENDING = 1 << 16


def _process_sets(basics: Any) -> Callable[[int], int]:
    @functools.lru_cache(maxsize=None)
    def group_of(set_id: int) -> int:
        if set_id == 0:  # everybody
            return 0
        ranks = basics._get_process_set_ids_and_ranks()[set_id]
        return join_group(f"horovod {set_id}", ranks, basics.rank())

    return group_of


def hook_torch(mpi_ops: Any) -> None:
    library, group_of = mpi_ops.mpi_lib, _process_sets(mpi_ops._basics)
    pending: dict[int, tuple[bytes, tuple[Any, ...]]] = {}
    unknown = lasting("synchronize"), ()

    def note_launches(name: str, operation: bytes) -> None:
        launch = getattr(library, name)

        @functools.wraps(launch)
        def noted(*arguments: Any) -> Any:
            handle = launch(*arguments)
            if len(pending) > _MOST_PENDING:
                pending.clear()
            pending[handle] = operation, arguments
            return handle

        setattr(library, name, noted)

    def describe_wait(handles: tuple[Any, ...], _keywords: object) -> Step:
        operation, arguments = pending.pop(handles[0], unknown)
        label = None
        for argument in arguments:
            if type(argument) is bytes:
                label = argument
        has_set = arguments and operation != b"join" and type(arguments[-1]) is int
        return Step(operation, group=group_of(arguments[-1]) if has_set else 0, label=label)

    for name in dir(library):
        match = re.match(f"horovod_torch_({_OPERATION})(?:_async|$)", name)
        if match:
            note_launches(name, lasting(match[1]))
    record(library, "horovod_torch_wait_and_clear", describe_wait)


def hook_tensorflow(mpi_ops: Any) -> None:
    """Eager calls only: in a graph these run once, as it is traced."""
    group_of = _process_sets(mpi_ops._basics)

    def describe(operation: bytes, _arguments: object, keywords: Mapping[str, Any]) -> Step:
        return Step(operation, group=group_of(keywords.get("process_set_id", 0)))

    for name in dir(mpi_ops.MPI_LIB):
        match = re.match(f"horovod_({_OPERATION})", name)
        if match:
            record(mpi_ops.MPI_LIB, name, functools.partial(describe, lasting(match[1])))
