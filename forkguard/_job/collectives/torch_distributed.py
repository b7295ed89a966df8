"""Hooks for torch.distributed."""

from __future__ import annotations

import functools
import os
import re
from typing import Any, Mapping

from forkguard._job.collectives import recorder
from forkguard._job.collectives.recorder import UNKNOWN_GROUP, Call, Group, always, pinned, track

_COLLECTIVE = "_?(all|reduce|broadcast|gather|scatter|barrier|monitored_barrier)"
_MAX_PENDING = 1 << 12


class _Hooks:
    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        # By id(), so that no group is kept alive: a group's destructor closes its connections.
        self._groups: dict[int, Group] = {}
        self._creators: Group | None = None  # every rank; numbers the calls of new_group
        self._pending: dict[int, Call] = {}
        self._unknown_wait = Call(pinned("wait"), recorder.MESSAGE)

    def refresh_groups(self, *_result: object) -> None:
        world = self._c10d._world
        present = {id(group): group for group in world.pg_group_ranks}
        for key in self._groups.keys() - present.keys():
            self._groups.pop(key).leave()
        if not world.default_pg:
            if self._creators:
                self._creators.leave()
            self._creators = None
            return
        own_rank, world_size = world.default_pg.rank(), world.default_pg.size()
        recorder.set_rank(own_rank, world_size)
        self._creators = self._creators or Group("new_group", range(world_size), own_rank)
        for key in present.keys() - self._groups.keys():
            group = present[key]
            ranks = list(world.pg_group_ranks[group])
            self._groups[key] = Group(world.pg_names.get(group), ranks, own_rank)

    def _find_group(self, group: Any) -> Group | None:
        """Also find a group that an unhooked function created, provided that torch lists it."""
        if id(group) not in self._groups and group in self._c10d._world.pg_group_ranks:
            self.refresh_groups()
        return self._groups.get(id(group))

    def _unlisted_id(self, group: Any) -> int:
        default = self._c10d._world.default_pg
        world_size = default.size() if default else int(os.environ.get("WORLD_SIZE", 0))
        return UNKNOWN_GROUP if group.size() < world_size else 0

    def start(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Call:
        given = {**dict(zip(("world_size", "rank"), arguments[3:])), **keywords}
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            given = {"rank": os.environ["RANK"], "world_size": os.environ["WORLD_SIZE"], **given}
        recorder.set_rank(int(given.get("rank", -1)), int(given.get("world_size", -1)))
        return Call(pinned("init_process_group"), recorder.START)

    def new_group(self, _arguments: object, keywords: Mapping[str, Any]) -> Call:
        """Every rank has to call it, but only the new group's members wait for each other."""
        if keywords.get("use_local_synchronization") or not self._creators:
            return Call(pinned("new_group"), recorder.START, UNKNOWN_GROUP)
        return self._creators.next_call(pinned("new_group"), recorder.START)

    def split_group(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Call:
        parent = arguments[0] if arguments else keywords.get("parent_pg")
        return self.collective(pinned("split_group"), (parent or self._c10d._world.default_pg,), {})

    def collective(self, name: bytes, arguments: tuple[Any, ...], _keywords: object) -> Call:
        group = self._find_group(arguments[0])
        return group.next_call(name) if group else Call(name, group=self._unlisted_id(arguments[0]))

    def message(self, name: bytes, arguments: tuple[Any, ...], _keywords: object) -> Call:
        group = self._find_group(arguments[0])
        if not group:
            return Call(name, recorder.MESSAGE, UNKNOWN_GROUP)
        return Call(name, recorder.MESSAGE, group.id, 0, arguments[2] if len(arguments) > 3 else -1)

    def launched(self, call: Call, work: object) -> None:
        if len(self._pending) > _MAX_PENDING:
            self._pending.clear()
        self._pending[id(work)] = call

    def wait(self, arguments: tuple[Any, ...], _keywords: object) -> Call:
        return self._pending.pop(id(arguments[0]), self._unknown_wait)


def hook(c10d: Any) -> None:
    hooks = _Hooks(c10d)
    for name in dir(c10d.ProcessGroup):
        is_message = name in ("send", "recv", "recv_anysource")
        if is_message or re.match(_COLLECTIVE, name):
            describe = hooks.message if is_message else hooks.collective
            call_name = pinned(name.lstrip("_"))
            track(c10d.ProcessGroup, name, functools.partial(describe, call_name), hooks.launched)
    track(c10d.Work, "wait", hooks.wait)

    shutdown = always(Call(pinned("destroy_process_group"), recorder.SHUTDOWN))
    for name, describe_change in {
        "init_process_group": hooks.start,
        "_new_group_with_tag": hooks.new_group,
        "split_group": hooks.split_group,
        "shrink_group": always(Call(pinned("shrink_group"), group=UNKNOWN_GROUP)),
        "destroy_process_group": shutdown,
        "_abort_process_group": shutdown,
    }.items():
        track(c10d, name, describe_change, hooks.refresh_groups)
    hooks.refresh_groups()
