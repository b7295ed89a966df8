"""Stands in for multiprocessing's forking Popen, with the server's child as the process."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
from importlib import import_module
from typing import Any

from forkguard._job import shim
from forkguard._job.workers import channel, descriptors, link, packing, surroundings
from forkguard.errors import NotCarriedError

_DIFFERENCES = (
    "workers come from a fork server: unlike forked ones, they get copies of the script's globals "
    "and share no memory pages with it, and cannot call MPI"
)
_has_told = False


def _tell_once() -> None:
    global _has_told
    if not _has_told:
        _has_told = True
        shim.load().say(_DIFFERENCES)


class _Blank:
    """A child of the server that waits to be told which worker it is."""

    def __init__(self) -> None:
        self.status, status_pipe = os.pipe()
        self.end, theirs = channel.pair()
        try:
            try:
                self._request(theirs.fileno(), status_pipe)
            except ConnectionError:  # Someone has killed the server.
                link.forget()
                self._request(theirs.fileno(), status_pipe)
        except BaseException:
            self.dismiss()
            raise
        finally:
            theirs.close()
            os.close(status_pipe)

    def _request(self, end: int, status_pipe: int) -> None:
        self.server = link.matched()
        self.server.request_worker(end, status_pipe)

    def dismiss(self) -> None:
        self.end.close()
        os.close(self.status)


def _pack_for_blank(process: Any, stack: contextlib.ExitStack) -> tuple[dict[str, Any], _Blank]:
    """The server forks while we pack."""
    blank = _Blank()
    try:
        parcel = packing.pack(
            process, blank.server.snapshot, is_hash_shared=blank.server.is_hash_shared
        )
        return stack.enter_context(parcel), blank
    except BaseException:
        blank.dismiss()
        raise


class ServedPopen:
    method = "fork"

    def __init__(self, process: Any, package: str) -> None:
        util = import_module(f"{package}.util")
        util._flush_std_streams()
        self.returncode: int | None = None
        self._polling = threading.RLock()
        # A DataLoader watches its workers by itself, so they can unpack side by side.
        is_awaited = not packing.is_data_loaders(process)
        with link.lock, contextlib.ExitStack() as temporary:
            label, blank = _pack_for_blank(process, temporary)
            ours, server = blank.end, blank.server
            self.sentinel, self._server = blank.status, server
            temporary.callback(ours.close)
            parent_sentinel, parent_alive = os.pipe()
            temporary.callback(os.close, parent_sentinel)
            self.finalizer = util.Finalize(self, util.close_fds, (self.sentinel, parent_alive))
            with contextlib.suppress(ConnectionError):  # The reply says why.
                private = (ours.fileno(), server.descriptor, self.sentinel, parent_alive)
                descriptors.send_all(ours, but=private)
                channel.send(ours, (surroundings.capture(), label, parent_sentinel, is_awaited))
            # The first record is slow, so it is made while the worker unpacks.
            _tell_once()
            shim.load().note_served()
            try:
                (self.pid, failure), _ = channel.receive(ours)
                if self.pid:
                    shim.load().adopt_worker(self.pid)
                if is_awaited and not failure:
                    failure, _ = channel.receive(ours)
            except (EOFError, ConnectionError):
                failure = "it died before it was ready"
            if failure:
                self.close()
                raise NotCarriedError(
                    f"forkguard's fork server cannot start {process.name}: {failure}"
                )

    def _has_ended(self, timeout: float | None) -> bool:
        events = select.poll()
        events.register(self.sentinel, select.POLLIN)
        return bool(events.poll(None if timeout is None else max(timeout, 0) * 1000))

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None and self._has_ended(timeout):
            with self._polling:
                if self.returncode is None:
                    report = os.read(self.sentinel, 16)
                    # With no report the server has died, and the kernel has killed its workers.
                    self._server.is_dead |= not report
                    self.returncode = int(report or -signal.SIGKILL)
        return self.returncode

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        return self.wait(0 if flag & os.WNOHANG else None)

    def _send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def interrupt(self) -> None:
        self._send_signal(signal.SIGINT)

    def terminate(self) -> None:
        self._send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._send_signal(signal.SIGKILL)

    def close(self) -> None:
        self.finalizer()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("only the rank can wait for its workers")
