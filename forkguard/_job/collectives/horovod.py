"""Hooks for Horovod. The shim tracks its start and shutdown natively."""

from __future__ import annotations

import functools
import re
from typing import Any, Mapping, Sequence

from forkguard._job.collectives import recorder
from forkguard._job.collectives.recorder import START, UNKNOWN_GROUP, Call, Group

_OPERATION = "(?:grouped_)?(?:allreduce|allgather|broadcast|alltoall|reducescatter)|join|barrier"
_MAX_PENDING = 1 << 16


class _ProcessSets:
    """Registers each set at its creation, so a rank that hangs before using it is a member."""

    def __init__(self, basics: Any) -> None:
        self._basics = basics
        self._groups: dict[int, Group] = {}
        self.exist = hasattr(basics, "_get_process_set_ids_and_ranks")  # from Horovod 0.23
        if not self.exist:
            return
        for function, call in [
            ("init", Call(recorder.pinned("hvd.init"), START)),
            ("_add_process_set_impl", Call(recorder.pinned("add_process_set"))),
            ("_remove_process_set_impl", Call(recorder.pinned("remove_process_set"))),
        ]:
            recorder.track(basics, function, recorder.always(call), self._refresh)
        if basics.is_initialized():
            self._refresh()

    def _refresh(self) -> None:
        """Register every set again, because Horovod reuses the ids of removed ones."""
        recorder.set_rank("horovod", -1, 0)
        for group in self._groups.values():
            group.leave()
        self._groups = {
            set_id: Group(f"horovod {set_id}", ranks, self._basics.rank(), f"set {set_id}")
            for set_id, ranks in self._basics._get_process_set_ids_and_ranks().items()
        }

    def group_id(self, set_id: int) -> int:
        if set_id == 0:  # the global set
            return 0
        if set_id not in self._groups:
            self._refresh()
        return self._groups[set_id].id if set_id in self._groups else UNKNOWN_GROUP


def hook_torch(mpi_ops: Any) -> None:
    library, sets = mpi_ops.mpi_lib, _ProcessSets(mpi_ops._basics)
    pending: dict[int, tuple[bytes, tuple[Any, ...]]] = {}
    unknown = recorder.pinned("synchronize"), ()

    def remember_launches(name: str, operation: bytes) -> None:
        launch = getattr(library, name)

        @functools.wraps(launch)
        def wrapper(*arguments: Any) -> Any:
            handle = launch(*arguments)
            if len(pending) > _MAX_PENDING:
                pending.clear()
            pending[handle] = operation, arguments
            return handle

        setattr(library, name, wrapper)

    def describe_wait(handles: Sequence[Any], _keywords: object) -> Call:
        operation, arguments = pending.pop(handles[0], unknown)
        label = None
        for argument in arguments:
            if type(argument) is bytes:
                label = argument
        if not sets.exist or not arguments or operation == b"join":
            return Call(operation, label=label)
        # From Horovod 0.27, two scale factors follow a reducescatter's process set.
        set_id = arguments[4 if operation.endswith(b"reducescatter") else -1]
        return Call(operation, group=sets.group_id(set_id), label=label)

    for name in dir(library):
        match = re.match(f"horovod_torch_({_OPERATION})(?:_async|$)", name)
        if match:
            remember_launches(name, recorder.pinned(match[1]))
    recorder.track(library, "horovod_torch_wait_and_clear", describe_wait)


def hook_tensorflow(mpi_ops: Any) -> None:
    """Track eager calls. In a graph these functions run only once, while it is traced."""
    sets = _ProcessSets(mpi_ops._basics)

    def describe(operation: bytes, _arguments: object, keywords: Mapping[str, Any]) -> Call:
        return Call(operation, group=sets.group_id(keywords.get("process_set_id", 0)))

    for name in dir(mpi_ops.MPI_LIB):
        match = re.match(f"horovod_({_OPERATION})", name)
        if match:
            recorder.track(
                mpi_ops.MPI_LIB, name, functools.partial(describe, recorder.pinned(match[1]))
            )
