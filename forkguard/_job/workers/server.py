"""The fork server: it imports what it is told to, forks workers, and reports how they end."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import select
import signal
import sys
import warnings
from typing import Any, NoReturn

from forkguard._job import imports, shim, workers
from forkguard._job.workers import channel, descriptors, ownership, stand_ins, worker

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
    own = ownership.own_modules()
    for name in ownership.half_imported():
        if name not in own:
            _left_by_the_rank.append(sys.modules.pop(name))
    bootstrap: Any = sys.modules["_frozen_importlib"]
    _left_by_the_rank.append(dict(bootstrap._module_locks))
    bootstrap._module_locks.clear()
    import _imp

    while _imp.lock_held():
        _imp.release_lock()


class _Server:
    def __init__(self, control: int, rank: int) -> None:
        self._control = channel.adopt(control)
        self._rank = rank
        self._status_pipes: dict[int, int] = {}
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._prctl = ctypes.CDLL(None).prctl
        self._obstacle = ""

    def _preload(self, request: dict[str, Any]) -> None:
        names = [name for name in request["modules"] if name not in sys.modules]
        if not names:
            return
        sys.path[:] = request["path"]
        # Without the launcher's variables, no library can join the job in the rank's name.
        os.environ.clear()
        for name, value in request["environment"].items():
            if name and not name.startswith(_LAUNCHER_PREFIXES):
                os.environ[name] = value
        for name in names:
            with contextlib.suppress(BaseException):  # A worker that needs it will say why.
                importlib.import_module(name)
        gc.freeze()
        if shim.load().check().verdict not in ("safe", "unknown"):
            packages = ", ".join(sorted({name.partition(".")[0] for name in names}))
            self._obstacle = self._obstacle or (
                f"importing {packages} started the fabric in the server too. Import the package "
                "that does so inside the function that uses it"
            )

    def _fork_worker(self, end: int, status_pipe: int) -> None:
        server = os.getpid()
        try:
            if self._obstacle:
                raise OSError(self._obstacle)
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
                code = worker.run(channel.adopt(end))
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
                    request, received = channel.receive(self._control)
                    self._preload(request)
                    if received:
                        self._fork_worker(*received)
        finally:
            for pid in self._status_pipes:
                os.kill(pid, signal.SIGKILL)
            for pid in self._status_pipes:
                os.waitpid(pid, 0)


def detach_and_serve(control: int, rank: int) -> NoReturn:
    """Fork once more, so that the rank's own os.wait() never meets the server."""
    try:
        # A signal to the whole group, such as Ctrl-C, is for the rank and its workers.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        gc.freeze()  # No finalizer of the rank's garbage may run here.
        if fork_quietly() == 0:
            workers.retire()
            _drop_descriptors(control)
            _forget_unfinished_imports()
            for name in filter(imports.starts_fabric, list(sys.modules)):
                _left_by_the_rank.append(sys.modules.pop(name))
            stand_ins.install()
            _Server(control, rank).serve()
    finally:
        os._exit(0)
