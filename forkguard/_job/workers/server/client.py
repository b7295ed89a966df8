"""The rank's end of the fork server: starts it, and sends it requests."""

from __future__ import annotations

import _thread
import contextlib
import fcntl
import gc
import os
import sys
from importlib import import_module
from typing import Iterator, Sequence

from forkguard import installation
from forkguard._job import shim, workers
from forkguard._job.workers import channel, fork_hooks, ownership, server, stand_ins
from forkguard._job.workers.libraries import native_settings
from forkguard._job.workers.libraries.matching import Matcher
from forkguard._job.workers.libraries.snapshot import Snapshot
from forkguard.errors import ForkguardError, NotCarriedError

_FRESH_SERVER = """\
import sys
sys.path[:] = sys.argv[3:]
from forkguard._job.workers.server import detach_and_serve
detach_and_serve(int(sys.argv[1]), int(sys.argv[2]))
"""
_EVERY_WORKER_NEEDS = (
    *("multiprocessing.popen_fork", "multiprocessing.queues", "multiprocessing.synchronize"),
    *("forkguard._job.workers.locks", "forkguard._job.workers.popen"),
)
_SAFE_TO_INTERRUPT = ("mpi4py", "horovod", "forkguard")


def _can_fork_server() -> bool:
    """A copy of the rank has its libraries imported already, but must be whole and clean."""
    if workers.is_fabric_loaded() and shim.load().check().verdict != "safe":
        return False
    return "mpi4py.MPI" not in sys.modules and all(
        name.partition(".")[0] in _SAFE_TO_INTERRUPT for name in ownership.half_imported_libraries()
    )


def _spawn_server(control: int) -> int:
    """posix_spawn runs no fork handler."""
    import subprocess

    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    importable = os.path.join(installation.package_directory() or "", "_boot", "importable")
    there = 3 if control != 3 else 4
    arguments = [str(there), str(os.getpid()), importable, *_search_path()]
    return os.posix_spawn(
        sys.executable,
        [sys.executable, *flags, "-c", _FRESH_SERVER, *arguments],
        os.environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, control, there)],
    )


def _search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def _above_standard_streams(end: channel.Socket) -> int:
    try:
        return fcntl.fcntl(end.fileno(), fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        end.close()


class Link:
    def __init__(self) -> None:
        self.descriptor, theirs = map(_above_standard_streams, channel.pair())
        self.is_dead = False  # A dying server's socket takes requests for a moment longer.
        self._identity = os.fstat(self.descriptor)
        self.snapshot = Snapshot()
        self._matcher = Matcher(self.snapshot)
        self.is_hash_shared = False  # Whether a string has the same hash() in the server.
        self._has_news = True  # The server may have changed since it described itself.
        rank = os.getpid()
        try:
            shim.load()  # Once for both processes.
            if _can_fork_server():
                self._take_snapshot()
                with fork_hooks.own_silenced():
                    starter = server.fork_quietly()
                    if starter == 0:
                        server.detach_and_serve(theirs, rank, self.snapshot)
            else:
                starter = _spawn_server(theirs)
        except BaseException:
            os.close(self.descriptor)
            raise
        finally:
            os.close(theirs)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(starter, 0)

    def _take_snapshot(self) -> None:
        with contextlib.suppress(ImportError):
            for name in _EVERY_WORKER_NEEDS:
                import_module(name)
        native_settings.discover(sys.modules.copy())
        self.snapshot.update()
        if gc.isenabled():
            gc.collect(1)  # The snapshot has made it due, and the first worker would wait for it.

    def is_ours(self) -> bool:
        """The job may have closed the descriptor, and used its number again."""
        try:
            return os.path.samestat(os.fstat(self.descriptor), self._identity)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_ours():
            os.close(self.descriptor)

    def _send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        if self.is_dead or not self.is_ours():
            raise BrokenPipeError
        end = channel.adopt(self.descriptor)
        try:
            channel.send(end, message, descriptors)
        finally:
            end.detach()

    def request_imports(self, modules: list[str], report_to: Sequence[int] = ()) -> None:
        self._has_news = True
        request = {"modules": modules, "path": _search_path(), "environment": dict(os.environ)}
        self._send({**request, "refused": stand_ins.refused}, report_to)

    def request_worker(self, end: int, status_pipe: int) -> None:
        self._send(None, [end, status_pipe])

    def match_libraries(self) -> str | None:
        """Have the server import all that the rank has. Return a package that ruined it."""
        modules = self.snapshot.modules
        fresh = modules.refresh()
        if not fresh and not self._has_news:
            return None
        ours, theirs = channel.pair()
        with contextlib.closing(ours):
            with contextlib.closing(theirs):
                wanted = [name for name in fresh if fresh[name] is not None]
                wanted = list(filter(modules.is_for_the_server, wanted))
                self.request_imports(wanted, [theirs.fileno()])
            last = None
            with contextlib.suppress(EOFError):
                while True:
                    last, _ = channel.receive(ours)
        if not last:
            raise BrokenPipeError
        if isinstance(last, list):
            raise NotCarriedError(f"forkguard's fork server cannot read its libraries:\n{last[0]}")
        if isinstance(last, str):
            return last
        self._matcher.take(last, fresh)
        native_settings.discover(fresh)
        self._has_news = False
        self.is_hash_shared = last["hash"] == hash("forkguard")
        return None


lock = _thread.RLock()
_link: Link | None = None
_left_by_the_parent: list[Link | None] = []


def current() -> Link:
    global _link
    with lock:
        if _link is None:
            _link = Link()
        return _link


def matched() -> Link:
    """Return a server that has the rank's libraries."""
    global _link
    while True:
        link = current()
        try:
            package = link.match_libraries()
        except ConnectionError:  # It is dead, and popen.py replaces it.
            raise
        except BaseException:  # Part of its description is lost.
            _link = None
            raise
        if package is None:
            return link
        if package in stand_ins.refused:
            raise NotCarriedError(f"forkguard's fork server cannot import {package}")
        stand_ins.refused.add(package)
        _link = None  # The server stays for the workers that it has.


def forget() -> None:
    global _link
    if _link:
        _link.close()
    _link = None


def _start_afresh_in_child() -> None:
    global lock
    lock = _thread.RLock()
    _left_by_the_parent.append(_link)  # Freeing its snapshot is slow, and could run finalizers.
    forget()


os.register_at_fork(after_in_child=_start_afresh_in_child)


@contextlib.contextmanager
def _if_free() -> Iterator[bool]:
    """An import holds locks that the thread which starts a worker may be waiting for."""
    held = lock
    is_free = held.acquire(blocking=False)
    try:
        with contextlib.suppress(OSError, ForkguardError):  # The first worker tries again.
            yield is_free
    finally:
        if is_free:
            held.release()


def start_ahead(*, is_late: bool) -> None:
    with _if_free() as is_free:
        if is_free and _link is None:
            if is_late and not _can_fork_server():
                from forkguard._job import late_install

                shim.load().say(
                    "the fork server starts after the fabric, so it must import the job's "
                    "libraries again and cannot share earlier locks: call "
                    f'forkguard.install(workers="server") above {late_install.line_to_move_above()}'
                )
            link = current()
            heavy = [name for name in list(sys.modules) if name in workers.SLOW_TO_IMPORT]
            link.request_imports([*heavy, *_EVERY_WORKER_NEEDS])


def import_alongside(name: str) -> None:
    """Have the server import a package while the rank does."""
    with _if_free() as is_free:
        if is_free and _link:
            _link.request_imports([name])
