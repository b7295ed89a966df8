"""Says what has become of a rank that is in no call, and what lies behind it."""

from __future__ import annotations

import signal
from typing import Mapping, NamedTuple

from forkguard.records.dumps import Call, Death, Dump, Exit, Process, Thread
from forkguard.records.sites import ForkEvent, Frame

# A child that died longer than this before the rank fell quiet has nothing to do with it.
_RECENT_SECONDS = 10


class History(NamedTuple):
    """What else is known of the job, by rank."""

    watched: frozenset[int] = frozenset()
    alive: frozenset[int] = frozenset()  # on this host, now
    exits: Mapping[int, Exit] = {}
    fatal_forks: Mapping[int, ForkEvent] = {}
    restarts: Mapping[int, ForkEvent] = {}


class Absence(NamedTuple):
    rank: int
    state: str  # slow, stuck, dead, exited-early or unknown
    cause: str  # a key of the catalogue's STALL_CAUSES
    where: Frame | None = None
    source: str | None = None
    last_call: Call | None = None
    child: Process | None = None
    death: Death | None = None
    fork: ForkEvent | None = None
    status: int | None = None


def _is_at_work(thread: Thread) -> bool:
    """Whether a worker is in the job's own code, rather than waiting for its next task."""
    for frame in thread.python_stack:
        if frame == thread.where:
            return True
        if frame.function == "_bootstrap":
            break
    return False


def _suspect_child(dump: Dump) -> Process | None:
    living = [child for child in dump.children if child.threads and child.state != "Z"]
    awaited = dump.main.awaited_pid if dump.main else None
    if not any(child.pid == awaited for child in living):
        awaited = None
    fits = [child for child in living if child.pid == awaited] if awaited else []
    fits = fits or [child for child in living if _is_at_work(child.threads[0])]
    if not fits and dump.main and dump.main.wait in ("child", "read"):
        fits = [child for child in living if not child.threads[0].python_stack]
    fits.sort(key=lambda child: not has_inherited_lock(child))
    return fits[0] if fits else None


def has_inherited_lock(child: Process) -> bool:
    """Only another thread could release it, and the fork left its holder behind."""
    return child.is_forked and bool(child.threads) and child.threads[0].wait == "lock"


def _dead_child(dump: Dump) -> Death | None:
    deaths = [death for death in dump.deaths if death.seconds_ago <= dump.quiet + _RECENT_SECONDS]
    deaths += [
        Death(child.pid, child.wait_status & 0x7F, child.forked_at, 0.0)
        for child in dump.children
        if child.wait_status and child.wait_status & 0x7F
    ]
    # A pool ends its own workers with SIGTERM.
    return min(deaths, key=lambda d: (d.signal == signal.SIGTERM, d.seconds_ago), default=None)


def _of_dump(rank: int, dump: Dump, is_cleared: bool) -> Absence:
    main = dump.main
    found = Absence(
        rank,
        state="stuck",
        cause="blocked",
        where=main.where if main else None,
        source=main.source if main else None,
        last_call=dump.left[0] if dump.left else None,
    )
    if dump.process and dump.process.state in ("T", "t"):
        return found._replace(state="slow" if is_cleared else "stuck", cause="stopped")
    is_busy = dump.activity not in (None, "idle")
    if is_cleared or (is_busy and not dump.is_overdue):
        return found._replace(state="slow", cause=dump.activity or "idle")
    if is_busy:
        return found._replace(cause="endless-spin" if dump.activity == "spinning" else "endless")
    child, death = _suspect_child(dump), _dead_child(dump)
    if child and (not death or death.signal == signal.SIGTERM or has_inherited_lock(child)):
        cause = "inherited-lock" if has_inherited_lock(child) else "child-blocked"
        return found._replace(cause=cause, child=child)
    if death:
        return found._replace(cause="child-died", death=death)
    return found if dump.activity else found._replace(state="unknown", cause="unmeasured")


def _of_silence(rank: int, history: History, is_cleared: bool) -> Absence:
    fork, ending = history.fatal_forks.get(rank), history.exits.get(rank)
    if is_cleared:
        return Absence(rank, "slow", "brief")
    if rank in history.alive:
        return Absence(rank, "unknown", "unanswered")
    if fork:
        return Absence(rank, "dead", "aborted-at-fork", fork.where, fork.source, fork=fork)
    if ending:
        last = ending.left[0] if ending.left else None
        state, cause = ("dead", "failed") if ending.status else ("exited-early", "exited")
        where, source = (last.where, last.source) if last else (None, None)
        return Absence(rank, state, cause, where, source, last, status=ending.status)
    if rank in history.watched:
        return Absence(rank, "dead", "vanished")
    return Absence(rank, "unknown", "unwatched")


def of_restart(rank: int, restart: ForkEvent) -> Absence:
    return Absence(rank, "stuck", "restarted", restart.where, restart.source, fork=restart)


def absence(rank: int, dump: Dump | None, history: History, *, is_cleared: bool) -> Absence:
    restart, fork = history.restarts.get(rank), history.fatal_forks.get(rank)
    if restart and not is_cleared:
        return of_restart(rank, restart)
    if dump and fork and not is_cleared:  # It hangs in a handler of SIGABRT.
        return Absence(rank, "stuck", "aborted-at-fork", fork.where, fork.source, fork=fork)
    return _of_dump(rank, dump, is_cleared) if dump else _of_silence(rank, history, is_cleared)
