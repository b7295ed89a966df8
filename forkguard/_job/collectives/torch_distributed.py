"""Hooks for torch.distributed."""

from __future__ import annotations

import functools
import os
import re
from typing import Any, Mapping

from forkguard._job.collectives import recorder
from forkguard._job.collectives.recorder import Step, lasting, record

_COLLECTIVE = "_?(all|reduce|broadcast|gather|scatter|barrier|monitored_barrier)"
_MOST_PENDING = 1 << 12


class _Group:
    def __init__(self, group_id: int) -> None:
        self.id, self.calls = group_id, 0


class _Hooks:
    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        # By id(), so that we keep nothing alive: a group's destructor closes its connections.
        self._groups: dict[int, _Group] = {}
        self._pending: dict[int, Step] = {}
        self._unknown_wait = Step(lasting("wait"), recorder.MESSAGE)

    def learn_groups(self, *_result: object) -> None:
        world = self._c10d._world
        known, self._groups = self._groups, {}
        if not world.default_pg:
            return
        own_rank = world.default_pg.rank()
        recorder.learn_rank(own_rank, world.default_pg.size())
        for group, ranks in world.pg_group_ranks.items():
            self._groups[id(group)] = known.get(id(group)) or _Group(
                recorder.join_group(world.pg_names.get(group), list(ranks), own_rank)
            )

    def start(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Step:
        given = {**dict(zip(("world_size", "rank"), arguments[3:])), **keywords}
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            given = {"rank": os.environ["RANK"], "world_size": os.environ["WORLD_SIZE"], **given}
        recorder.learn_rank(int(given.get("rank", -1)), int(given.get("world_size", -1)))
        return Step(lasting("init_process_group"), recorder.START)

    def collective(self, name: bytes, arguments: tuple[Any, ...], _keywords: object) -> Step:
        group = self._groups.get(id(arguments[0]))
        if not group:
            return Step(name)
        group.calls += 1
        return Step(name, recorder.COLLECTIVE, group.id, group.calls & 0x7FFFFFFF)

    def message(self, name: bytes, arguments: tuple[Any, ...], _keywords: object) -> Step:
        group = self._groups.get(id(arguments[0]))
        peer = arguments[2] if len(arguments) > 3 else -1
        return Step(name, recorder.MESSAGE, group.id if group else 0, 0, peer)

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

    new_group = Step(lasting("new_group"), recorder.START)
    shutdown = Step(lasting("destroy_process_group"), recorder.SHUTDOWN)
    record(c10d, "init_process_group", hooks.start, hooks.learn_groups)
    record(c10d, "_new_group_with_tag", lambda *_: new_group, hooks.learn_groups)
    record(c10d, "destroy_process_group", lambda *_: shutdown, hooks.learn_groups)
    hooks.learn_groups()
