"""Who started whom, with the processes that look alike merged."""

from __future__ import annotations

import os
import signal
from typing import Hashable, Iterable, Mapping, Sequence

from forkguard._util.text import signal_name
from forkguard.diagnosis.timeline_model import Branch
from forkguard.records.reader import Header, RecordFile
from forkguard.records.sites import ForkEvent

_DEEPEST = 10


def severity_of_fork(event: ForkEvent) -> str:
    if not event.problem or event.action == "allowed" or event.is_cured:
        return "none"
    is_certain = event.verdict in ("will-abort", "unsafe") or event.action != "logged"
    return "error" if is_certain else "warning"


def severity_of_death(number: int) -> str:
    """Pools end their workers by SIGTERM as a matter of course."""
    return "none" if number == signal.SIGTERM else "error"


class _Node:
    def __init__(self, host: str, pid: int, rank: int | None, parent_pid: int | None) -> None:
        self.host, self.pid, self.rank, self.parent_pid = host, pid, rank, parent_pid
        self.programs: list[str] = []  # An exec adds one.
        self.remarks: set[tuple[str, str]] = set()
        self.forks = 0
        self.children: list[_Node] = []


class _Family:
    """The processes of one run on one host. Containers may give two ranks one pid."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._nodes: dict[int, dict[int | None, _Node]] = {}

    def _node(self, pid: int, rank: int | None, parent_pid: int | None) -> _Node:
        node = _Node(self._host, pid, rank, parent_pid)
        return self._nodes.setdefault(pid, {}).setdefault(rank, node)

    def _find(self, pid: int | None, rank: int | None) -> _Node | None:
        namesakes = self._nodes.get(pid or 0, {})
        return namesakes.get(rank) or next(iter(namesakes.values()), None)

    def add(self, file: RecordFile, header: Header, rank: int | None) -> None:
        node = self._node(header.identity[1], rank, header.parent_pid)
        program = os.path.basename(header.program)
        if program not in node.programs[-1:]:
            node.programs.append(program)
        node.forks += sum(event.count for event in file.events.values())
        for noun, events in (("fork", file.events.values()), ("restart", file.restarts)):
            judged = ((severity_of_fork(event), f"{noun}: {event.verdict}") for event in events)
            node.remarks.update(remark for remark in judged if remark[0] != "none")
        if file.unguarded:
            node.remarks.add(("warning", f"not guarded: it {file.unguarded.reason}"))
        for ending in file.journal.exits.values() if file.journal else ():
            node.remarks.add(("warning" if ending.status else "none", f"exit {ending.status}"))

    def add_ancestors(self, header: Header, rank: int | None) -> None:
        """Fill in the processes with no file, such as shells, up to the nearest that has one."""
        pids = [pid for pid, _ in header.ancestors]
        nearest = next((at for at, pid in enumerate(pids) if pid in self._nodes), 0)
        above = self._find(pids[nearest], rank) if nearest else None
        for at, (pid, name) in enumerate(header.ancestors[:nearest]):
            self._node(pid, above.rank if above else rank, pids[at + 1]).programs = [name]

    def add_children(self, file: RecordFile, header: Header, rank: int | None) -> None:
        """Most children write no file, but a dump may show them, or a signal kill them."""
        for dump in file.journal.dumps if file.journal else ():
            pids = {seen.pid for seen in dump.children}
            for seen in dump.children:
                parent_pid = seen.parent_pid if seen.parent_pid in pids else header.identity[1]
                node = self._find(seen.pid, rank) or self._node(seen.pid, rank, parent_pid)
                node.programs = node.programs or [seen.name]
                if seen.forked_at:
                    node.remarks.add(("none", f"forked at {seen.forked_at}"))
        for death in (milestone for milestone in file.milestones if milestone.kind == "death"):
            node = self._find(death.pid, rank) or self._node(death.pid, rank, header.identity[1])
            node.remarks.add(
                (severity_of_death(death.signal), f"killed by {signal_name(death.signal)}")
            )
            if death.place:
                node.remarks.add(("none", f"forked at {death.place}"))

    def roots(self) -> list[Branch]:
        nodes = [node for namesakes in self._nodes.values() for node in namesakes.values()]
        tops: list[_Node] = []
        for node in nodes:
            parent = self._find(node.parent_pid, node.rank)
            (parent.children if parent else tops).append(node)
        placed: set[_Node] = set()
        # What lies too deep, or in a circle of reused pids, starts a tree of its own.
        return [_branch(node, None, placed, 0) for node in (*tops, *nodes) if node not in placed]


def _branch(node: _Node, parent_rank: int | None, placed: set[_Node], depth: int) -> Branch:
    placed.add(node)
    below = node.children if depth < _DEEPEST else ()
    children = [_branch(one, node.rank, placed, depth + 1) for one in below if one not in placed]
    return Branch(
        program=" > ".join(node.programs) or "child",
        processes=((node.host, node.pid),),
        ranks=() if node.rank is None or node.rank == parent_rank else (node.rank,),
        remarks=tuple(sorted(node.remarks)),
        forks=node.forks,
        children=tuple(children),
    )


def _likeness(branch: Branch) -> Hashable:
    children = frozenset(map(_likeness, branch.children))
    return branch.program, bool(branch.ranks), branch.remarks, children


def _is_troubled(branch: Branch) -> bool:
    has_error = any(severity == "error" for severity, _ in branch.remarks)
    return has_error or any(map(_is_troubled, branch.children))


def _merged(branches: Iterable[Branch]) -> tuple[Branch, ...]:
    alike: dict[Hashable, list[Branch]] = {}
    for branch in branches:
        alike.setdefault(_likeness(branch), []).append(branch)
    merged = [
        same[0]._replace(
            processes=tuple(process for branch in same for process in branch.processes),
            ranks=tuple(sorted({rank for branch in same for rank in branch.ranks})),
            forks=sum(branch.forks for branch in same),
            children=_merged(child for branch in same for child in branch.children),
        )
        for same in alike.values()
    ]
    return tuple(sorted(merged, key=lambda b: (not _is_troubled(b), len(b.processes), b.ranks)))


def of(files: Sequence[RecordFile], ranks: Mapping[RecordFile, int | None]) -> tuple[Branch, ...]:
    headed = sorted(((f, f.header) for f in files if f.header), key=lambda pair: pair[1].time)
    families: dict[tuple[str | None, str], _Family] = {}
    for file, header in headed:
        host = header.identity[0]
        families.setdefault((file.run, host), _Family(host)).add(file, header, ranks.get(file))
    for file, header in headed:
        family = families[file.run, header.identity[0]]
        family.add_ancestors(header, ranks.get(file))
        family.add_children(file, header, ranks.get(file))
    return _merged(root for family in families.values() for root in family.roots())
