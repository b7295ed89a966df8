"""Builds the tree of parent and child processes, and merges identical subtrees."""

from __future__ import annotations

import os
import signal
from typing import Hashable, Iterable, Mapping, Sequence

from forkguard._util.text import signal_name
from forkguard.diagnosis.fork_findings import severity_of
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.timeline.model import TreeNode
from forkguard.records.reader import Header, RecordFile

_MAX_DEPTH = 10


def severity_of_death(number: int) -> str:
    """SIGTERM is no error: it is how a process pool normally stops its workers."""
    return "none" if number == signal.SIGTERM else "error"


class _Process:
    def __init__(self, host: str, pid: int, rank: int | None, parent_pid: int | None) -> None:
        self.host, self.pid, self.rank, self.parent_pid = host, pid, rank, parent_pid
        self.programs: list[str] = []  # An exec adds one.
        self.tags: set[tuple[str, str]] = set()
        self.forks = 0
        self.children: list[_Process] = []


class _HostProcesses:
    """The processes of one run on one host. In separate containers, two ranks can have one pid."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._by_pid: dict[int, dict[int | None, _Process]] = {}

    def _process(self, pid: int, rank: int | None, parent_pid: int | None) -> _Process:
        proc = _Process(self._host, pid, rank, parent_pid)
        return self._by_pid.setdefault(pid, {}).setdefault(rank, proc)

    def _find(self, pid: int | None, rank: int | None) -> _Process | None:
        by_rank = self._by_pid.get(pid or 0, {})
        return by_rank.get(rank) or next(iter(by_rank.values()), None)

    def add(self, file: RecordFile, header: Header, rank: int | None) -> None:
        proc = self._process(header.identity[1], rank, header.parent_pid)
        program = os.path.basename(header.program)
        if program not in proc.programs[-1:]:
            proc.programs.append(program)
        proc.forks += sum(event.count for event in file.events.values())
        for noun, events in (("fork", file.events.values()), ("restart", file.restarts)):
            tags = ((severity_of(event), f"{noun}: {event.verdict}") for event in events)
            proc.tags.update(tag for tag in tags if tag[0] != "none")
        if file.unguarded:
            proc.tags.add(("warning", f"not guarded: it {file.unguarded.reason}"))
        for ending in file.journal.exits.values() if file.journal else ():
            proc.tags.add(("warning" if ending.status else "none", f"exit {ending.status}"))

    def add_ancestors(self, header: Header, rank: int | None) -> None:
        """Fill in the processes with no file, such as shells, up to the nearest that has one."""
        pids = [pid for pid, _ in header.ancestors]
        nearest = next((at for at, pid in enumerate(pids) if pid in self._by_pid), 0)
        above = self._find(pids[nearest], rank) if nearest else None
        for at, (pid, name) in enumerate(header.ancestors[:nearest]):
            self._process(pid, above.rank if above else rank, pids[at + 1]).programs = [name]

    def add_children(self, file: RecordFile, header: Header, rank: int | None) -> None:
        """Add the children that wrote no file, but appear in a dump or were killed by a signal."""
        for dump in file.journal.dumps if file.journal else ():
            pids = {seen.pid for seen in dump.children}
            for seen in dump.children:
                parent_pid = seen.parent_pid if seen.parent_pid in pids else header.identity[1]
                proc = self._find(seen.pid, rank) or self._process(seen.pid, rank, parent_pid)
                proc.programs = proc.programs or [seen.name]
                if seen.forked_at:
                    proc.tags.add(("none", f"forked at {seen.forked_at}"))
        for death in (record for record in file.timeline_records if record.kind == "death"):
            proc = self._find(death.pid, rank) or self._process(death.pid, rank, header.identity[1])
            severity = severity_of_death(death.signal)
            proc.tags.add((severity, f"killed by {signal_name(death.signal)}"))
            if death.place:
                proc.tags.add(("none", f"forked at {death.place}"))

    def roots(self) -> list[TreeNode]:
        processes = [proc for by_rank in self._by_pid.values() for proc in by_rank.values()]
        roots: list[_Process] = []
        for proc in processes:
            parent = self._find(proc.parent_pid, proc.rank)
            (parent.children if parent else roots).append(proc)
        placed: set[_Process] = set()
        # A process that is too deep, or in a cycle of reused pids, becomes the root of a new tree.
        return [
            _subtree(proc, None, placed, 0) for proc in (*roots, *processes) if proc not in placed
        ]


def _subtree(
    proc: _Process, parent_rank: int | None, placed: set[_Process], depth: int
) -> TreeNode:
    placed.add(proc)
    below = proc.children if depth < _MAX_DEPTH else ()
    children = [_subtree(one, proc.rank, placed, depth + 1) for one in below if one not in placed]
    return TreeNode(
        program=" > ".join(proc.programs) or "child",
        processes=((proc.host, proc.pid),),
        ranks=() if proc.rank is None or proc.rank == parent_rank else (proc.rank,),
        tags=tuple(sorted(proc.tags)),
        forks=proc.forks,
        children=tuple(children),
    )


def _merge_key(node: TreeNode) -> Hashable:
    children = frozenset(map(_merge_key, node.children))
    return node.program, bool(node.ranks), node.tags, children


def _has_error(node: TreeNode) -> bool:
    has_error = any(severity == "error" for severity, _ in node.tags)
    return has_error or any(map(_has_error, node.children))


def _merge(nodes: Iterable[TreeNode]) -> tuple[TreeNode, ...]:
    merged = [
        same[0]._replace(
            processes=tuple(proc for node in same for proc in node.processes),
            ranks=tuple(sorted({rank for node in same for rank in node.ranks})),
            forks=sum(node.forks for node in same),
            children=_merge(child for node in same for child in node.children),
        )
        for same in group_by(nodes, _merge_key).values()
    ]
    return tuple(sorted(merged, key=lambda n: (not _has_error(n), len(n.processes), n.ranks)))


def build_tree(
    files: Sequence[RecordFile], ranks: Mapping[RecordFile, int | None]
) -> tuple[TreeNode, ...]:
    with_header = sorted(((f, f.header) for f in files if f.header), key=lambda pair: pair[1].time)
    hosts: dict[tuple[str | None, str], _HostProcesses] = {}
    for file, header in with_header:
        host = header.identity[0]
        hosts.setdefault((file.run, host), _HostProcesses(host)).add(file, header, ranks.get(file))
    for file, header in with_header:
        on_host = hosts[file.run, header.identity[0]]
        on_host.add_ancestors(header, ranks.get(file))
        on_host.add_children(file, header, ranks.get(file))
    return _merge(root for on_host in hosts.values() for root in on_host.roots())
