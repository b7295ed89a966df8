"""The rank's connection to the fork server: starts the server, and sends it requests."""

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
from forkguard._job.workers.base import c_api
from forkguard._job.workers.base.packages import package_of
from forkguard._job.workers.libraries import native_settings
from forkguard._job.workers.libraries.matching import Matcher
from forkguard._job.workers.libraries.snapshot import Snapshot
from forkguard._job.workers.process import fabric_stubs, fork_hooks, modules
from forkguard._job.workers.server import channel, main
from forkguard.errors import ForkguardError, NotCarriedError

_SPAWNED_SERVER = """\
import sys
sys.path[:] = sys.argv[3:]
from forkguard._job.workers.server.main import detach_and_serve
detach_and_serve(int(sys.argv[1]), int(sys.argv[2]))
"""
_EVERY_WORKER_NEEDS = (
    *("multiprocessing.popen_fork", "multiprocessing.queues", "multiprocessing.synchronize"),
    "forkguard._job.workers.server.popen",
)
_SAFE_TO_FORK_DURING_IMPORT = ("mpi4py", "horovod", "forkguard")


def _can_fork_server() -> bool:
    """Forking the server saves imports, but is unsafe under a fabric or during an import, and
    after a native runtime has started its threads."""
    now = shim.load().check()
    if workers.is_fabric_loaded() and now.fabric_verdict != "safe":
        return False
    if not all(threads.is_python for threads in now.lost_threads):
        return False
    return "mpi4py.MPI" not in sys.modules and all(
        package_of(name) in _SAFE_TO_FORK_DURING_IMPORT
        for name in modules.libraries_being_imported()
    )


def _search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def _spawn_server(control: int) -> int:
    """Start a new Python with posix_spawn, which runs no fork handler."""
    import subprocess

    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    importable = os.path.join(installation.package_directory() or "", "_boot", "importable")
    inherited = 3 if control != 3 else 4  # dup2() to the same number would keep close-on-exec.
    arguments = [str(inherited), str(os.getpid()), importable, *_search_path()]
    return os.posix_spawn(
        sys.executable,
        [sys.executable, *flags, "-c", _SPAWNED_SERVER, *arguments],
        os.environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, control, inherited)],
    )


def _fork_server(control: int, snapshot: Snapshot) -> int:
    with contextlib.suppress(ImportError):
        for name in _EVERY_WORKER_NEEDS:
            import_module(name)
    native_settings.discover(sys.modules.copy())
    snapshot.update()
    if not gc.get_freeze_count():
        # Reset the collector's counters. Otherwise the snapshot makes a full collection due,
        # which copies every page that is shared with the server while the first worker waits.
        gc.freeze()
        gc.unfreeze()
    rank_pid = os.getpid()
    with fork_hooks.user_hooks_disabled():
        pid = main.fork_without_warning()
        if pid == 0:
            main.detach_and_serve(control, rank_pid, snapshot)
    return pid


def _move_above_standard_streams(end: channel.Socket) -> int:
    with contextlib.closing(end):
        return fcntl.fcntl(end.fileno(), fcntl.F_DUPFD_CLOEXEC, 3)


class Connection:
    def __init__(self) -> None:
        shim.load()  # Before the fork, so that the server inherits it.
        self.descriptor, theirs = map(_move_above_standard_streams, channel.pair())
        self.is_dead = False  # A dying server's socket accepts requests for a moment longer.
        self.snapshot = Snapshot()
        self._stat = os.fstat(self.descriptor)
        self._matcher = Matcher(self.snapshot)
        self._needs_description = True
        try:
            self.is_forked = _can_fork_server()
            child = _fork_server(theirs, self.snapshot) if self.is_forked else _spawn_server(theirs)
        except BaseException:
            os.close(self.descriptor)
            raise
        finally:
            os.close(theirs)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)

    def _is_open(self) -> bool:
        """The job may have closed the descriptor, and reused its number."""
        try:
            return os.path.samestat(os.fstat(self.descriptor), self._stat)
        except OSError:
            return False

    def close(self) -> None:
        if self._is_open():
            os.close(self.descriptor)

    def send(self, request: object, descriptors: Sequence[int] = ()) -> None:
        if self.is_dead or not self._is_open():
            raise BrokenPipeError
        end = channel.from_descriptor(self.descriptor)
        try:
            channel.send(end, request, descriptors)
        finally:
            end.detach()

    def request_imports(self, names: list[str], reply_to: Sequence[int] = ()) -> None:
        self._needs_description = True
        request = {"modules": names, "path": _search_path(), "environment": dict(os.environ)}
        self.send({**request, "blocked": fabric_stubs.blocked_packages}, reply_to)

    def match_libraries(self) -> str | None:
        """Have the server import the rank's libraries. Return the package that broke it, if any."""
        tracker = self.snapshot.modules
        fresh = tracker.refresh()
        if not fresh and not self._needs_description:
            return None
        names = [it for it in fresh if fresh[it] is not None and tracker.may_server_import(it)]
        kind, value = main.IMPORTING, None
        ours, theirs = channel.pair()
        with contextlib.closing(ours), contextlib.suppress(EOFError):
            with contextlib.closing(theirs):
                self.request_imports(names, [theirs.fileno()])
            while kind == main.IMPORTING:
                (kind, value), _ = channel.receive(ours)
        if not value:
            raise BrokenPipeError
        if kind == main.FAILED:
            raise NotCarriedError(f"forkguard's fork server cannot read its libraries:\n{value}")
        if kind == main.IMPORTING:
            return str(value)
        self._matcher.match(value, fresh)
        native_settings.discover(fresh)
        self._needs_description = False
        return None


lock = _thread.RLock()
_connection: Connection | None = None


def _disconnect() -> None:
    global _connection
    if _connection:
        _connection.close()
    _connection = None


def _connect_with_libraries() -> Connection:
    """Replace a server that an import broke. The old one keeps running for its workers."""
    global _connection
    while True:
        connection = _connection = _connection or Connection()
        try:
            package = connection.match_libraries()
        except ConnectionError:
            raise
        except BaseException:  # The server's reply was only partly read.
            _connection = None
            raise
        if package is None:
            return connection
        if package in fabric_stubs.blocked_packages:
            raise NotCarriedError(f"forkguard's fork server cannot import {package}")
        fabric_stubs.blocked_packages.add(package)
        _connection = None


def request_worker(end: int, status_pipe: int) -> Connection:
    """Have the server fork a child with these descriptors. The caller holds `lock`."""
    try:
        (connection := _connect_with_libraries()).send(None, [end, status_pipe])
    except ConnectionError:  # The server has been killed, so start another.
        _disconnect()
        (connection := _connect_with_libraries()).send(None, [end, status_pipe])
    return connection


def _reset_in_child() -> None:
    global lock
    lock = _thread.RLock()
    c_api.keep_alive(_connection)  # Freeing its snapshot is slow, and could run finalizers.
    _disconnect()


os.register_at_fork(after_in_child=_reset_in_child)


@contextlib.contextmanager
def _try_lock() -> Iterator[bool]:
    """For import hooks, which must not wait: the lock's holder may be waiting for their import."""
    held = lock
    is_locked = held.acquire(blocking=False)
    try:
        with contextlib.suppress(OSError, ForkguardError):  # The first worker tries again.
            yield is_locked
    finally:
        if is_locked:
            held.release()


def start_early(*, warn_if_late: bool) -> None:
    """Start the server before any worker is wanted."""
    global _connection
    with _try_lock() as is_locked:
        if is_locked and _connection is None:
            if warn_if_late and not _can_fork_server():
                from forkguard._job import late_install

                shim.load().say(
                    "the fork server starts after the fabric, so it must import the job's "
                    "libraries again and cannot share earlier locks: call "
                    f'forkguard.install(workers="server") above {late_install.line_to_move_above()}'
                )
            _connection = Connection()
            slow = [name for name in list(sys.modules) if name in workers.SLOW_TO_IMPORT]
            _connection.request_imports([*slow, *_EVERY_WORKER_NEEDS])


def import_in_parallel(name: str) -> None:
    """Have the server import a package while the rank does."""
    with _try_lock() as is_locked:
        if is_locked and _connection:
            _connection.request_imports([name])
