"""The fork server: it imports what it is told to, forks workers, and reports how they end."""

from __future__ import annotations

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
from forkguard._job.workers import channel, descriptors, fork_hooks, ownership, stand_ins, worker
from forkguard._job.workers.libraries import native_settings
from forkguard._job.workers.libraries.matching import Describer
from forkguard._job.workers.libraries.snapshot import Snapshot

_LAUNCHER_PREFIXES = ("OMPI_", "PMI_", "PMIX_")
_PR_SET_PDEATHSIG = 1
_RANK_CHECK_MS = 1000

_left_by_the_rank: list[object] = []


def fork_quietly() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # From 3.12, about threads; the job did not ask for it.
        return os.fork()


def _drop_descriptors(control: int) -> None:
    """Hold no pipe open, and keep the numbers taken: inherited objects still name them."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in {0, 1, 2, *descriptors.list_open()} - {control, nowhere}:
        os.dup2(nowhere, number, inheritable=False)
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    ctypes.CDLL(None).fflush(None)


def _forget_unfinished_imports() -> None:
    """The rank forked us inside an import, which never returns here."""
    for name in ownership.half_imported_libraries():
        _left_by_the_rank.append(sys.modules.pop(name))
    bootstrap: Any = sys.modules["_frozen_importlib"]
    _left_by_the_rank.append(dict(bootstrap._module_locks))
    bootstrap._module_locks.clear()
    import _imp

    while _imp.lock_held():
        _imp.release_lock()


class _Server:
    def __init__(self, control: int, rank: int, snapshot: Snapshot) -> None:
        self._control = channel.adopt(control)
        self._rank = rank
        self._status_pipes: dict[int, int] = {}
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._prctl = ctypes.CDLL(None).prctl
        self._snapshot = snapshot
        self._describer = Describer(snapshot)
        self._is_described = False
        self._fabric_starter = ""

    def _preload(self, request: dict[str, Any], announce: Callable[[str], object]) -> None:
        missing = [name for name in request["modules"] if name not in sys.modules]
        if not missing and self._is_described:
            return
        stand_ins.refused.update(request["refused"])
        sys.path[:] = request["path"]
        # Without the launcher's variables, no library can join the job in the rank's name.
        os.environ.clear()
        for name, value in request["environment"].items():
            if name and not name.startswith(_LAUNCHER_PREFIXES):
                os.environ[name] = value
        for package, names in itertools.groupby(missing, lambda name: name.partition(".")[0]):
            if self._fabric_starter:
                return
            announce(package)
            for name in names:
                with contextlib.suppress(BaseException):  # A worker that needs it will say why.
                    importlib.import_module(name)
            if shim.load().check().verdict not in ("safe", "unknown"):
                self._fabric_starter = package
        announce("")
        fork_hooks.silence()
        self._describer.update()
        self._is_described = True
        gc.freeze()

    def _report(self, request: dict[str, Any], end: channel.Socket) -> None:
        """Name each package before its import, and describe the libraries at the end.

        If there is no description, the package that was named last is to blame.
        """

        def send(message: object) -> None:
            with contextlib.suppress(ConnectionError):
                channel.send(end, message)

        try:
            self._preload(request, send)
            send(self._fabric_starter or {**self._describer.take_news(), "hash": hash("forkguard")})
        except Exception:
            send([traceback.format_exc()])
        end.close()

    def _answer(self, request: dict[str, Any] | None, received: list[int]) -> None:
        if request is None:
            self._fork_worker(*received)
        elif received:
            self._report(request, channel.adopt(*received))
        else:
            self._preload(request, len)

    def _fork_worker(self, end: int, status_pipe: int) -> None:
        server = os.getpid()
        try:
            pid = fork_quietly()
        except OSError as error:
            with contextlib.suppress(OSError):
                channel.send(refusal := channel.adopt(os.dup(end)), (0, str(error)))
                refusal.close()
            os.close(status_pipe)
        else:
            if pid == 0:
                self._become_worker(server, end, status_pipe)
            self._status_pipes[pid] = status_pipe
        os.close(end)

    def _become_worker(self, server: int, end: int, status_pipe: int) -> NoReturn:
        code = 1
        try:
            self._prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            signal.set_wakeup_fd(-1)
            self._control.close()
            for number in (status_pipe, self._woken, self._waker, *self._status_pipes.values()):
                os.close(number)
            if os.getppid() == server:
                code = worker.run(channel.adopt(end), self._snapshot)
        finally:
            os._exit(code)

    def _report_exits(self) -> None:
        os.read(self._woken, 4096)
        for pid in list(self._status_pipes):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                pipe = self._status_pipes.pop(pid)
                with contextlib.suppress(BrokenPipeError):
                    os.write(pipe, b"%d" % code)
                os.close(pipe)

    def _is_rank_alive(self) -> bool:
        """A child that native code forked from the rank may keep the control socket open."""
        try:
            with open(f"/proc/{self._rank}/stat", "rb") as file:
                return file.read().rpartition(b")")[2].split()[0] != b"Z"
        except (FileNotFoundError, ProcessLookupError):
            return False

    def serve(self) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        events = select.poll()
        for source in (self._control.fileno(), self._woken):
            events.register(source, select.POLLIN)
        try:
            while (ready := dict(events.poll(_RANK_CHECK_MS))) or self._is_rank_alive():
                if self._woken in ready:
                    self._report_exits()
                if self._control.fileno() in ready:
                    self._answer(*channel.receive(self._control))
        finally:
            for pid in self._status_pipes:
                os.kill(pid, signal.SIGKILL)
            for pid in self._status_pipes:
                os.waitpid(pid, 0)


def detach_and_serve(control: int, rank: int, snapshot: Snapshot | None = None) -> NoReturn:
    """Fork once more, so that the rank's own os.wait() never meets the server."""
    try:
        # A signal to the whole group, such as Ctrl-C, is for the rank and its workers.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        fork_hooks.silence()
        native_settings.discover({})
        gc.freeze()  # No finalizer of the rank's garbage may run here.
        if fork_quietly() == 0:
            workers.retire()
            _drop_descriptors(control)
            _forget_unfinished_imports()
            for name in filter(stand_ins.covers, list(sys.modules)):
                _left_by_the_rank.append(sys.modules.pop(name))
            stand_ins.install()
            _Server(control, rank, snapshot or Snapshot()).serve()
    finally:
        os._exit(0)
