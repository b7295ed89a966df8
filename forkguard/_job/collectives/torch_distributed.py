"""Hooks for torch.distributed. They give each call its line, its root and its peer; the flight
recorder adds the calls that torch makes from C++ (csrc/adapters/torch_recorder.c)."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from typing import Any, Callable, Mapping, Sequence

from forkguard._job.collectives import recorder
from forkguard._job.collectives.recorder import UNKNOWN_GROUP, Call, Group, always, pinned, track

_COLLECTIVE = "_?(all|reduce|broadcast|gather|scatter|barrier|monitored_barrier)"
_MESSAGES = {"send": recorder.SEND, "recv": recorder.RECEIVE, "recv_anysource": recorder.RECEIVE}
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
# The first argument of these differs between ranks in a healthy job, or is no tensor.
_UNSIZED = "all_?to_?all|gather|scatter|barrier|monitored_barrier|.*_coalesced"
_RECORDED_BACKENDS = ("gloo", "nccl")


@functools.lru_cache(maxsize=None)
def _type_name(dtype: object) -> bytes:
    return pinned(str(dtype).rpartition(".")[2])


def _first_tensor(value: Any) -> Any:
    while type(value) is list:
        value = value[0]
    return value


def _agreed_tensor(name: str, arguments: Sequence[Any]) -> Any:
    """Return the tensor whose type and size must be the same on every rank, if there is one."""
    if name in ("allgather", "reduce_scatter"):  # NCCL allows a list of unequal parts.
        parts = arguments[1 if name == "allgather" else 2]
        parts = parts[0] if type(parts[0]) is list else parts
        if len({part.numel() for part in parts}) > 1:
            return None
    return _first_tensor(arguments[2 if "gather" in name else 1])


class _Backend(Group):
    """One backend of a process group. Its calls are numbered as the flight recorder does."""

    def __init__(self, group: Any, ranks: Sequence[int], own_rank: int, backend: str) -> None:
        description = getattr(group, "group_desc", "undefined")
        name = "" if description == "undefined" else description
        self.is_numbered_by_torch = backend in _RECORDED_BACKENDS
        self.counts_messages = backend == "gloo"
        self.messages = 0
        super().__init__(str(getattr(group, "group_name", "")), ranks, own_rank, name, backend)

    def number_in(self, source: Any) -> int:
        if self.is_numbered_by_torch:
            try:
                return int(source._get_sequence_number_for_group()) - self.messages + 1
            except Exception:
                self.is_numbered_by_torch = False
        return self.next_number()


class _Hooks:
    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        # By id(), so that no group is kept alive: a group's destructor closes its connections.
        # Each has a backend for each type of device, or one under "" if they are all the same.
        self._groups: dict[int, dict[str, _Backend]] = {}
        self._creators: Group | None = None  # every rank; numbers the calls of new_group

    def _backends_of(self, group: Any, own_rank: int) -> dict[str, _Backend]:
        world = self._c10d._world
        ranks = list(world.pg_group_ranks[group])
        config = getattr(world, "pg_backend_config", {}).get(group, "")
        names = dict(part.split(":") for part in config.split(",") if ":" in part)
        made = {name: _Backend(group, ranks, own_rank, name) for name in {*names.values()} or [""]}
        if len(made) == 1:
            return {"": made.popitem()[1]}
        return {device: made[name] for device, name in names.items()}

    def refresh_groups(self) -> None:
        world = self._c10d._world
        present = {id(group): group for group in world.pg_group_ranks}
        for key in self._groups.keys() - present.keys():
            for backend in self._groups.pop(key).values():
                backend.leave()
        recorder.shim.forkguard_follow_recorder(bool(present))
        if not world.default_pg:
            if self._creators:
                self._creators.leave()
            self._creators = None
            return
        own_rank, world_size = world.default_pg.rank(), world.default_pg.size()
        recorder.set_rank("torch", own_rank, world_size)
        self._creators = self._creators or Group("new_group", range(world_size), own_rank)
        for key in present.keys() - self._groups.keys():
            self._groups[key] = self._backends_of(present[key], own_rank)

    def _find(self, arguments: Sequence[Any]) -> tuple[_Backend | None, Any]:
        """Return the call's backend, and the object of torch's that counts its calls.

        Also find a group that an unhooked function created, provided that torch lists it.
        """
        group = arguments[0]
        if id(group) not in self._groups and group in self._c10d._world.pg_group_ranks:
            self.refresh_groups()
        backends = self._groups.get(id(group), {})
        if len(backends) < 2:
            return backends.get(""), group
        # A barrier's options have a device too.
        device = _first_tensor(next(filter(lambda value: value != [], arguments[1:]))).device
        return backends.get(device.type), group._get_backend(device)

    def _unlisted_id(self, group: Any) -> int:
        default = self._c10d._world.default_pg
        world_size = default.size() if default else int(os.environ.get("WORLD_SIZE", 0))
        return UNKNOWN_GROUP if group.size() < world_size else 0

    def start(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
        given = {**dict(zip(("world_size", "rank"), arguments[3:])), **keywords}
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            given = {"rank": os.environ["RANK"], "world_size": os.environ["WORLD_SIZE"], **given}
        recorder.set_rank("torch", int(given.get("rank", -1)), int(given.get("world_size", -1)))
        return Call(pinned("init_process_group"), recorder.START)

    def new_group(self, _arguments: object, keywords: Mapping[str, Any]) -> Call:
        """Every rank has to call it, but only the new group's members wait for each other."""
        creators = self._creators
        if keywords.get("use_local_synchronization") or not creators:
            return Call(pinned("new_group"), recorder.START, UNKNOWN_GROUP)
        return Call(pinned("new_group"), recorder.START, creators.id, creators.next_number())

    def split_group(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
        parent = arguments[0] if arguments else keywords.get("parent_pg")
        backends = self._groups.get(id(parent or self._c10d._world.default_pg), {})
        group = next((backend.id for backend in backends.values()), UNKNOWN_GROUP)
        return Call(pinned("split_group"), recorder.START, group)

    def describer_of_collective(self, function: str) -> recorder.Describer:
        name = function.lstrip("_")
        encoded, is_sized, has_root = pinned(name), not re.match(_UNSIZED, name), name in _ROOTED

        def describe(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, ...]:
            arguments = (*arguments, *keywords.values()) if keywords else arguments
            backend, counter = self._find(arguments)
            if not backend:
                return Call(encoded, group=self._unlisted_id(arguments[0]))
            root = getattr(arguments[-1], "rootRank", -1) if has_root else -1
            tensor = _agreed_tensor(name, arguments) if is_sized else None
            type_, size = (
                (None, 0) if tensor is None else (_type_name(tensor.dtype), tensor.numel())
            )
            number = backend.number_in(counter)
            return encoded, recorder.COLLECTIVE, backend.id, number, root, -1, type_, size, None

        return describe

    def message(self, name: str, arguments: Sequence[Any], _keywords: object) -> Call:
        backend = self._find(arguments)[0]
        if not backend:
            return Call(pinned(name), _MESSAGES[name], UNKNOWN_GROUP)
        backend.messages += backend.counts_messages
        peer = arguments[2] if len(arguments) > 3 else -1
        tag = arguments[-1] if backend.counts_messages else -1  # NCCL ignores it.
        return Call(pinned(name), _MESSAGES[name], backend.id, 0, peer, tag)


def _hide_from_compiler(wrapper: Callable[..., Any]) -> None:
    """After a graph break, torch.compile would try to compile the wrapper and all that it calls."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(wrapper.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(wrapper.__code__)


def hook(c10d: Any) -> None:
    hooks = _Hooks(c10d)
    wrappers = [recorder.track_wait(c10d.Work, "wait")]
    for name in dir(c10d.ProcessGroup):
        if name in _MESSAGES:
            describe: recorder.Describer = functools.partial(hooks.message, name)
        elif re.match(_COLLECTIVE, name):
            describe = hooks.describer_of_collective(name)
        else:
            continue
        wrappers.append(recorder.track_launch(c10d.ProcessGroup, name, describe))

    shutdown = always(Call(pinned("destroy_process_group"), recorder.SHUTDOWN))
    for name, describe in {
        "init_process_group": hooks.start,
        "_new_group_with_tag": hooks.new_group,
        "split_group": hooks.split_group,
        "shrink_group": always(Call(pinned("shrink_group"), group=UNKNOWN_GROUP)),
        "destroy_process_group": shutdown,
        "_abort_process_group": shutdown,
    }.items():
        wrappers.append(track(c10d, name, describe, hooks.refresh_groups))
    hooks.refresh_groups()
    with contextlib.suppress(AttributeError):  # This torch has no compiler.
        for wrapper in filter(None, wrappers):
            _hide_from_compiler(wrapper)
