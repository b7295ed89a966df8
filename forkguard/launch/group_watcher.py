"""An idle third process in the job's process group, beside the supervisor and the job.

The kernel does not say whether a signal went to one process or to its whole group, so the
supervisor asks whether the watcher received it too. The watcher also passes on SIGSTOP and SIGKILL,
which the supervisor cannot catch.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
from typing import Iterator, NoReturn

from forkguard._util import processes
from forkguard._util.files import list_directory
from forkguard.launch import job_control

# The kernel signals a group's members one after another.
_GROUP_DELAY_SECONDS = 0.02
_POLL_MILLISECONDS = 200

# Messages to the watcher. Any other byte is a signal number, and asks whether that signal came.
_SUPERVISOR_STOPS, _SUPERVISOR_CONTINUES = b"\xfe", b"\xff"


def _close_all_but(*kept: int) -> None:
    """Close the job's descriptors here, so that a reader sees EOF when the job closes them."""
    for descriptor in set(map(int, list_directory("/proc/self/fd"))) - set(kept):
        with contextlib.suppress(OSError):
            if descriptor > 2:
                os.close(descriptor)
            else:
                devnull = os.open(os.devnull, os.O_RDWR)
                if devnull != descriptor:
                    os.dup2(devnull, descriptor)
                    os.close(devnull)


def _sync_stopped_state(supervisor: int, job: int, has_stopped_with_job: bool) -> None:
    """Keep the supervisor and the job either both stopped or both running."""
    if not processes.is_stopped(supervisor):
        job_control.move_job_to_foreground(supervisor, job)
    elif not processes.is_stopped(job):
        with contextlib.suppress(OSError):
            if has_stopped_with_job:  # Somebody has continued or killed the job by its own pid.
                os.kill(supervisor, signal.SIGCONT)
            elif processes.is_stopped(supervisor):  # Check again: SIGCONT may be on its way.
                os.kill(job, signal.SIGSTOP)


def _watch(supervisor: int, job: int, requests: int, replies: int) -> NoReturn:
    try:
        _close_all_but(requests, replies)
        poll, has_stopped_with_job = select.poll(), False
        poll.register(requests, select.POLLIN)
        while True:
            if not poll.poll(_POLL_MILLISECONDS):
                _sync_stopped_state(supervisor, job, has_stopped_with_job)
            elif not (message := os.read(requests, 1)):
                break
            elif message in (_SUPERVISOR_STOPS, _SUPERVISOR_CONTINUES):
                has_stopped_with_job = message == _SUPERVISOR_STOPS
            else:
                was_received = signal.sigtimedwait([message[0]], _GROUP_DELAY_SECONDS)
                os.write(replies, b"y" if was_received else b"n")
        # EOF: the supervisor got a SIGKILL, which without forkguard would have hit the job.
        os.kill(job, signal.SIGKILL)
    finally:
        os._exit(0)


class GroupWatcher:
    """The supervisor's handle. A watcher that has died or never started reports no signals."""

    def __init__(self, job: int) -> None:
        self.pid = 0
        supervisor = os.getpid()
        with contextlib.suppress(OSError):
            requests, self._requests = os.pipe()
            self._replies, replies = os.pipe()
            self.pid = os.fork() or _watch(supervisor, job, requests, replies)
            _close_all_but(2, self._requests, self._replies)

    def _continue_if_stopped(self) -> bool:
        """The watcher stays stopped if the group was stopped and only the supervisor continued."""
        is_stopped = processes.is_stopped(self.pid)
        if is_stopped:
            os.kill(self.pid, signal.SIGCONT)
        return is_stopped

    def _send(self, message: bytes) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.pid and os.write(self._requests, message))
        return False

    def also_received(self, number: int) -> bool:
        if not self._send(bytes([number])):
            return False
        poll, was_continued = select.poll(), False
        poll.register(self._replies, select.POLLIN)
        while not poll.poll(_POLL_MILLISECONDS):
            was_continued |= self._continue_if_stopped()
        has_received = os.read(self._replies, 1) == b"y"
        return has_received and not (was_continued and number == signal.SIGCONT)

    @contextlib.contextmanager
    def stopped_with_job(self) -> Iterator[None]:
        """Inside this block, the watcher continues the stopped supervisor once the job runs."""
        self._send(_SUPERVISOR_STOPS)
        yield
        self._send(_SUPERVISOR_CONTINUES)

    def close(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self.pid = 0
