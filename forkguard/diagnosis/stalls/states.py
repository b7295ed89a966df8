"""Determines the state of a missing rank that is in no call, and the cause of that state."""

from __future__ import annotations

import signal
from typing import Mapping, NamedTuple

from forkguard.diagnosis.calls.messages import Sent
from forkguard.diagnosis.stalls.stacks import is_in_job_code
from forkguard.records.calls import Call
from forkguard.records.dumps import Death, Dump, Exit, Process
from forkguard.records.ends import Raised
from forkguard.records.sites import ForkEvent, Frame

# A child's death is unrelated if it came more than this long before the rank's last call.
_RECENT_SECONDS = 10


class History(NamedTuple):
    """What the records show about each rank, apart from its dump."""

    watched: frozenset[int] = frozenset()
    alive: frozenset[int] = frozenset()  # on this host, now
    exits: Mapping[int, Exit] = {}
    fatal_forks: Mapping[int, ForkEvent] = {}
    restarts: Mapping[int, ForkEvent] = {}
    exceptions: Mapping[int, Raised] = {}


class MissingRanks(NamedTuple):
    """Ranks with the same state, cause and line. The other fields are those of the first."""

    ranks: tuple[int, ...]
    state: str  # a key of catalogue.stall.TITLES
    cause: str  # a key of catalogue.stall.CAUSES
    where: Frame | None = None
    source: str | None = None
    last_call: Call | None = None
    child: Process | None = None
    death: Death | None = None
    fork: ForkEvent | None = None
    status: int | None = None
    call: Call | None = None  # the call that they are to blame for
    sent: Sent | None = None
    exception: str | None = None


def _awaited_child(dump: Dump) -> Process | None:
    living = [child for child in dump.children if child.threads and child.state != "Z"]
    awaited = dump.main.awaited_pid if dump.main else None
    if not any(child.pid == awaited for child in living):
        awaited = None
    candidates = [child for child in living if child.pid == awaited] if awaited else []
    candidates = candidates or [child for child in living if child.deadlock]
    mains = ((child, child.threads[0]) for child in living)
    candidates = candidates or [
        c for c, main in mains if is_in_job_code(main.python_stack, main.where)
    ]
    if not candidates and dump.main and dump.main.wait in ("child", "read"):
        candidates = [child for child in living if not child.threads[0].python_stack]
    return candidates[0] if candidates else None


def _dead_child(dump: Dump) -> Death | None:
    deaths = [death for death in dump.deaths if death.seconds_ago <= dump.quiet + _RECENT_SECONDS]
    deaths += [
        Death(child.pid, child.wait_status & 0x7F, child.forked_at, 0.0)
        for child in dump.children
        if child.wait_status and child.wait_status & 0x7F
    ]
    # A pool ends its own workers with SIGTERM.
    return min(deaths, key=lambda d: (d.signal == signal.SIGTERM, d.seconds_ago), default=None)


def _of_wait(found: MissingRanks, call: Call) -> MissingRanks:
    """The rank is in a call, but in none that the others can end."""
    if call.kind != "shutdown":
        return found._replace(state="slow", cause="on-gpu", where=call.where, source=call.source)
    at = call if call.where or not found.last_call else found.last_call
    found = found._replace(where=at.where, source=at.source, call=call)
    return found._replace(state="exited-early", cause="shutting-down")


def of_dump(ranks: tuple[int, ...], dump: Dump, *, is_cleared: bool) -> MissingRanks:
    where, source = (dump.main.where, dump.main.source) if dump.main else (None, None)
    found = MissingRanks(ranks, "stuck", "blocked", where, source, dump.log.last_finished)
    if dump.waiting and not is_cleared:
        return _of_wait(found, dump.waiting)
    if dump.process and dump.process.state in ("T", "t"):
        return found._replace(state="slow" if is_cleared else "stuck", cause="stopped")
    is_busy = dump.activity not in (None, "idle")
    if is_cleared or (is_busy and not dump.is_overdue):
        return found._replace(state="slow", cause=dump.activity or "idle")
    if is_busy:
        return found._replace(cause="endless-spin" if dump.activity == "spinning" else "endless")
    child, death = _awaited_child(dump), _dead_child(dump)
    if child and (not death or death.signal == signal.SIGTERM or child.deadlock):
        cause = "fork-deadlock" if child.deadlock else "child-blocked"
        return found._replace(cause=cause, child=child)
    if death:
        return found._replace(cause="child-died", death=death)
    return found if dump.activity else found._replace(state="unknown", cause="unmeasured")


def _of_exit(ranks: tuple[int], record: Exit) -> MissingRanks:
    last = record.log.last_finished
    state, cause = ("dead", "failed") if record.status else ("exited-early", "exited")
    where, source = (last.where, last.source) if last else (None, None)
    return MissingRanks(ranks, state, cause, where, source, last, status=record.status)


def _of_fork(ranks: tuple[int], state: str, cause: str, fork: ForkEvent) -> MissingRanks:
    return MissingRanks(ranks, state, cause, fork.where, fork.source, fork=fork)


def of_rank(rank: int, dump: Dump | None, history: History, outcome: str) -> MissingRanks:
    ranks, fork = (rank,), history.fatal_forks.get(rank)
    if outcome == "cleared":
        return (
            of_dump(ranks, dump, is_cleared=True) if dump else MissingRanks(ranks, "slow", "brief")
        )
    if rank in history.restarts:
        return _of_fork(ranks, "stuck", "restarted", history.restarts[rank])
    if rank in history.exceptions:
        raised = history.exceptions[rank]
        state = "exited-early" if dump else "dead"
        return MissingRanks(
            ranks, state, "raised", raised.where, raised.source, exception=raised.name
        )
    if not dump and rank in history.alive:
        return MissingRanks(ranks, "unknown", "unanswered")
    if fork:  # A rank that still wrote a dump hangs in a handler of SIGABRT.
        return _of_fork(ranks, "stuck" if dump else "dead", "aborted-at-fork", fork)
    if dump:
        return of_dump(ranks, dump, is_cleared=False)
    if rank in history.exits:
        return _of_exit(ranks, history.exits[rank])
    if rank in history.watched and outcome == "stopped":
        return MissingRanks(ranks, "unknown", "no-dump-at-stop")
    if rank in history.watched:
        return MissingRanks(ranks, "dead", "vanished")
    return MissingRanks(ranks, "unknown", "unwatched")
