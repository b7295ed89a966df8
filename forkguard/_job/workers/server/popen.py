"""Replaces multiprocessing's forking Popen with one whose process is a child of the server."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import signal
import threading
from importlib import import_module
from typing import Any

from forkguard._job import shim, workers
from forkguard._job.workers.base.packages import package_of
from forkguard._job.workers.server import channel, client, descriptors, payload
from forkguard.errors import NotCarriedError

_NOTICE = (
    "workers come from a fork server: they get copies of the script's globals, share no memory "
    "pages with it, and cannot call MPI"
)


class _ServerLaunch:
    """Overrides the methods of popen_fork.Popen that fork, or wait for a child."""

    _util: Any
    returncode: int | None

    def _launch(self, process: Any) -> None:
        util = self._util
        self._status_lock = threading.RLock()
        with client.lock, contextlib.ExitStack() as stack:
            self.sentinel, status_pipe = os.pipe()
            parent_sentinel, parent_alive = os.pipe()
            self.finalizer = util.Finalize(self, util.close_fds, (self.sentinel, parent_alive))
            stack.callback(os.close, parent_sentinel)
            ours, theirs = channel.pair()
            stack.callback(ours.close)
            try:
                with contextlib.closing(theirs), open(status_pipe, "wb", buffering=0):
                    self._server = client.request_worker(theirs.fileno(), status_pipe)
                # The server forks while this process pickles.
                packing = payload.pack(process, self._server.snapshot, self._server.is_forked)
                packed = stack.enter_context(packing)
                # A DataLoader notices a dead worker by itself, so its workers unpack in parallel.
                should_wait = not payload.is_data_loader_worker(process)
                with contextlib.suppress(ConnectionError):  # The reply says why.
                    private = ours.fileno(), self._server.descriptor, self.sentinel, parent_alive
                    descriptors.send_all(ours, excluded=private)
                    channel.send(ours, (packed, parent_sentinel, should_wait))
                # The first record is slow to write, so write it while the worker unpacks.
                workers.say_once(_NOTICE)
                shim.load().note_served()
                if failure := self._receive_reply(ours, should_wait):
                    raise NotCarriedError(
                        f"forkguard's fork server cannot start {process.name}: {failure}"
                    )
            except BaseException:
                self.finalizer()
                raise

    def _receive_reply(self, end: channel.Socket, should_wait: bool) -> str:
        """Return why the worker has failed, or ""."""
        try:
            (self.pid, failure), _ = channel.receive(end)
            if self.pid:
                shim.load().adopt_worker(self.pid)
            if should_wait and not failure:
                failure, _ = channel.receive(end)
        except (EOFError, ConnectionError):
            return "it died before it was ready"
        return str(failure)

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self.returncode is None:
            events = select.poll()
            events.register(self.sentinel, select.POLLIN)
            if events.poll(0 if flag & os.WNOHANG else None):
                self._read_exit_code()
        return self.returncode

    def _read_exit_code(self) -> None:
        with self._status_lock:
            if self.returncode is None:
                status = os.read(self.sentinel, 16)
                # EOF means that the server has died, and the kernel has killed its workers.
                self._server.is_dead |= not status
                self.returncode = int(status or -signal.SIGKILL)

    def _send_signal(self, number: int) -> None:
        if self.poll() is None:  # The server reaps a worker at once, which frees its pid.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("only the rank can wait for its workers")


@functools.lru_cache(maxsize=None)
def subclass(original: type) -> type:
    """Each multiprocessing package has its own Popen."""
    util = import_module(f"{package_of(original.__module__)}.util")
    return type("ServerPopen", (_ServerLaunch, original), {"_util": util})
