"""The server process: it imports libraries, forks workers, and reports their exit codes.

A request is None, to fork a worker, or a dict of modules to import. If a socket comes with the
dict, the server sends (IMPORTING, package) there before each import, and DESCRIBED or FAILED at the
end. If IMPORTING comes last, that package has started the fabric in the server, or killed it.
"""

from __future__ import annotations

import _imp
import contextlib
import ctypes
import gc
import importlib
import itertools
import os
import select
import signal
import sys
import traceback
import warnings
from typing import Any, Callable, NoReturn

from forkguard._job import shim, workers
from forkguard._job.workers.base import c_api
from forkguard._job.workers.base.packages import package_of
from forkguard._job.workers.libraries.matching import Describer
from forkguard._job.workers.libraries.snapshot import Snapshot
from forkguard._job.workers.process import fabric_stubs, fork_hooks, modules
from forkguard._job.workers.server import channel, descriptors, worker

IMPORTING, DESCRIBED, FAILED = "importing", "described", "failed"

_LAUNCHER_PREFIXES = ("OMPI_", "PMI_", "PMIX_")
_PR_SET_PDEATHSIG = 1
_RANK_CHECK_MS = 1000


def fork_without_warning() -> int:
    """Python 3.12 warns about a fork with threads, but this one is not the job's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def _release_descriptors(control: int) -> None:
    """Point descriptors at /dev/null. This closes the rank's pipes, and reserves the numbers."""
    null = os.open(os.devnull, os.O_RDWR)
    for number in {0, 1, 2, *descriptors.list_open()} - {control, null}:
        os.dup2(null, number, inheritable=False)
    # Discard the rank's buffered output, which every worker would print again.
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    c_api.libc.fflush(None)


def _reset_imports() -> None:
    """The rank may have forked the server inside an import, which never finishes here."""
    for name in {
        *modules.libraries_being_imported(),
        *filter(fabric_stubs.is_stubbed, sys.modules),
    }:
        c_api.keep_alive(sys.modules.pop(name))
    locks = sys.modules["_frozen_importlib"]._module_locks
    c_api.keep_alive(dict(locks))
    locks.clear()
    while _imp.lock_held():
        _imp.release_lock()
    fabric_stubs.install()


class _Server:
    def __init__(self, control: int, rank_pid: int, snapshot: Snapshot) -> None:
        self._control = channel.from_descriptor(control)
        self._rank_pid = rank_pid
        self._status_pipes: dict[int, int] = {}  # By the worker's pid.
        self._wakeup_reader, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._prctl = c_api.libc.prctl  # Looked up once, not in each worker.
        self._snapshot = snapshot
        self._describer = Describer(snapshot)
        self._has_updated = False
        self._fabric_package = ""  # The one whose import has started the fabric here.

    def _import(self, request: dict[str, Any], reply: Callable[[str, object], object]) -> None:
        missing = [name for name in request["modules"] if name not in sys.modules]
        if self._fabric_package or (self._has_updated and not missing):
            return
        fabric_stubs.blocked_packages.update(request["blocked"])
        sys.path[:] = request["path"]
        # Without the launcher's variables, no library can start MPI with the rank's identity.
        os.environ.clear()
        for name, value in request["environment"].items():
            if name and not name.startswith(_LAUNCHER_PREFIXES):
                os.environ[name] = value
        for package, names in itertools.groupby(missing, package_of):
            reply(IMPORTING, package)
            for name in names:
                with contextlib.suppress(BaseException):  # A worker that needs it shows the error.
                    importlib.import_module(name)
            if shim.load().check().fabric_verdict not in ("safe", "unknown"):
                self._fabric_package = package
                return
        reply(IMPORTING, "")
        fork_hooks.remove_copied_hooks()
        self._describer.update()
        self._has_updated = True
        gc.freeze()

    def _import_and_describe(self, request: dict[str, Any], end: channel.Socket) -> None:
        def reply(kind: str, value: object) -> None:
            with contextlib.suppress(ConnectionError):
                channel.send(end, (kind, value))

        try:
            self._import(request, reply)
            if self._fabric_package:
                reply(IMPORTING, self._fabric_package)
            else:
                reply(DESCRIBED, self._describer.describe_changes())
        except Exception:
            reply(FAILED, traceback.format_exc())
        end.close()

    def _handle(self, request: dict[str, Any] | None, received: list[int]) -> None:
        if request is None:
            self._fork_worker(channel.from_descriptor(received[0]), received[1])
        elif received:
            self._import_and_describe(request, channel.from_descriptor(*received))
        else:
            self._import(request, lambda *_: None)

    def _fork_worker(self, end: channel.Socket, status_pipe: int) -> None:
        server_pid = os.getpid()
        try:
            pid = fork_without_warning()
        except OSError as error:
            with contextlib.suppress(OSError):
                channel.send(end, (0, str(error)))
            os.close(status_pipe)
        else:
            self._status_pipes[pid] = status_pipe
            if pid == 0:
                self._become_worker(server_pid, end)
        end.close()

    def _become_worker(self, server_pid: int, end: channel.Socket) -> NoReturn:
        code = 1
        try:
            self._prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            signal.set_wakeup_fd(-1)
            self._control.close()
            for number in (self._wakeup_reader, self._wakeup_writer, *self._status_pipes.values()):
                os.close(number)
            if os.getppid() == server_pid:  # Otherwise the server died before the prctl().
                code = worker.run(end, self._snapshot)
        finally:
            os._exit(code)

    def _report_exits(self) -> None:
        os.read(self._wakeup_reader, 4096)
        for pid in list(self._status_pipes):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                pipe = self._status_pipes.pop(pid)
                with contextlib.suppress(BrokenPipeError):
                    os.write(pipe, b"%d" % code)
                os.close(pipe)

    def _is_rank_alive(self) -> bool:
        """EOF is not enough: a child that native code forked may keep the control socket open."""
        try:
            with open(f"/proc/{self._rank_pid}/stat", "rb") as file:
                return file.read().rpartition(b")")[2].split()[0] != b"Z"
        except (FileNotFoundError, ProcessLookupError):
            return False

    def serve(self) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        events = select.poll()
        for source in (self._control.fileno(), self._wakeup_reader):
            events.register(source, select.POLLIN)
        try:
            while (ready := dict(events.poll(_RANK_CHECK_MS))) or self._is_rank_alive():
                if self._wakeup_reader in ready:
                    self._report_exits()
                if self._control.fileno() in ready:
                    self._handle(*channel.receive(self._control))
        finally:
            for pid in self._status_pipes:
                os.kill(pid, signal.SIGKILL)
            for pid in self._status_pipes:
                os.waitpid(pid, 0)


def detach_and_serve(control: int, rank_pid: int, snapshot: Snapshot | None = None) -> NoReturn:
    """Fork once more, so that the server is not a child that the rank's os.wait() could see."""
    try:
        # A signal to the whole group, such as Ctrl-C, is meant for the rank and its workers.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        shim.load()
        fork_hooks.remove_copied_hooks()
        gc.freeze()  # The finalizers of the rank's garbage must not run here.
        if fork_without_warning() == 0:
            workers.disable_for_good()
            _release_descriptors(control)
            _reset_imports()
            _Server(control, rank_pid, snapshot or Snapshot()).serve()
    finally:
        os._exit(0)
