"""Hooks for torch.distributed."""

from __future__ import annotations

import functools
import os
import re
from typing import Any, Mapping

from forkguard._job.collectives import recorder
from forkguard._job.collectives.recorder import UNKNOWN_GROUP, Group, Step, always, lasting, record

_COLLECTIVE = "_?(all|reduce|broadcast|gather|scatter|barrier|monitored_barrier)"
_MOST_PENDING = 1 << 12


class _Hooks:
    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        # By id(), so that we keep nothing alive: a group's destructor closes its connections.
        self._groups: dict[int, Group] = {}
        self._makers: Group | None = None  # everybody, counting their calls of new_group
        self._pending: dict[int, Step] = {}
        self._unknown_wait = Step(lasting("wait"), recorder.MESSAGE)

    def learn_groups(self, *_result: object) -> None:
        world = self._c10d._world
        present = {id(group): group for group in world.pg_group_ranks}
        for key in self._groups.keys() - present.keys():
            self._groups.pop(key).leave()
        if not world.default_pg:
            if self._makers:
                self._makers.leave()
            self._makers = None
            return
        own_rank, world_size = world.default_pg.rank(), world.default_pg.size()
        recorder.learn_rank(own_rank, world_size)
        self._makers = self._makers or Group("new_group", range(world_size), own_rank)
        for key in present.keys() - self._groups.keys():
            group = present[key]
            ranks = list(world.pg_group_ranks[group])
            self._groups[key] = Group(world.pg_names.get(group), ranks, own_rank)

    def _meet(self, group: Any) -> Group | None:
        """Return a group that was made by a function that we do not hook, if torch lists it."""
        if group in self._c10d._world.pg_group_ranks:
            self.learn_groups()
        return self._groups.get(id(group))

    def _unlisted_id(self, group: Any) -> int:
        default = self._c10d._world.default_pg
        world_size = default.size() if default else int(os.environ.get("WORLD_SIZE", 0))
        return UNKNOWN_GROUP if group.size() < world_size else 0

    def start(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Step:
        given = {**dict(zip(("world_size", "rank"), arguments[3:])), **keywords}
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            given = {"rank": os.environ["RANK"], "world_size": os.environ["WORLD_SIZE"], **given}
        recorder.learn_rank(int(given.get("rank", -1)), int(given.get("world_size", -1)))
        return Step(lasting("init_process_group"), recorder.START)

    def new_group(self, _arguments: object, keywords: Mapping[str, Any]) -> Step:
        """Every rank has to call it, but only the new group's members wait for each other."""
        if keywords.get("use_local_synchronization") or not self._makers:
            return Step(lasting("new_group"), recorder.START, UNKNOWN_GROUP)
        return self._makers.next_step(lasting("new_group"), recorder.START)

    def split_group(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Step:
        parent = arguments[0] if arguments else keywords.get("parent_pg")
        return self.collective(
            lasting("split_group"), (parent or self._c10d._world.default_pg,), {}
        )

    def collective(self, name: bytes, arguments: tuple[Any, ...], _keywords: object) -> Step:
        group = self._groups.get(id(arguments[0])) or self._meet(arguments[0])
        return group.next_step(name) if group else Step(name, group=self._unlisted_id(arguments[0]))

    def message(self, name: bytes, arguments: tuple[Any, ...], _keywords: object) -> Step:
        group = self._groups.get(id(arguments[0])) or self._meet(arguments[0])
        if not group:
            return Step(name, recorder.MESSAGE, UNKNOWN_GROUP)
        return Step(name, recorder.MESSAGE, group.id, 0, arguments[2] if len(arguments) > 3 else -1)

    def launched(self, step: Step, work: object) -> None:
        if len(self._pending) > _MOST_PENDING:
            self._pending.clear()
        self._pending[id(work)] = step

    def wait(self, arguments: tuple[Any, ...], _keywords: object) -> Step:
        return self._pending.pop(id(arguments[0]), self._unknown_wait)


def hook(c10d: Any) -> None:
    hooks = _Hooks(c10d)
    for name in dir(c10d.ProcessGroup):
        is_message = name in ("send", "recv", "recv_anysource")
        if is_message or re.match(_COLLECTIVE, name):
            describe = hooks.message if is_message else hooks.collective
            step_name = lasting(name.lstrip("_"))
            record(c10d.ProcessGroup, name, functools.partial(describe, step_name), hooks.launched)
    record(c10d.Work, "wait", hooks.wait)

    shutdown = always(Step(lasting("destroy_process_group"), recorder.SHUTDOWN))
    for name, describe_change in {
        "init_process_group": hooks.start,
        "_new_group_with_tag": hooks.new_group,
        "split_group": hooks.split_group,
        "shrink_group": always(Step(lasting("shrink_group"), group=UNKNOWN_GROUP)),
        "destroy_process_group": shutdown,
        "_abort_process_group": shutdown,
    }.items():
        record(c10d, name, describe_change, hooks.learn_groups)
    hooks.learn_groups()
