"""An idle third process in the job's process group, for what the supervisor cannot see itself.

It tells whether a signal went to the whole group, which the kernel does not say. And it acts for a
supervisor that is stopped or dead: SIGSTOP and SIGKILL cannot be caught and passed on.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
from typing import Iterator, NoReturn

from forkguard._util import processes
from forkguard.launch import job_control

# The kernel signals a group's members one after another.
_GROUP_DELAY_SECONDS = 0.02
_POLL_MILLISECONDS = 200

# Any other message is a signal's number.
_STOPS_WITH_JOB, _RUNS_AGAIN = b"\xfe", b"\xff"


def _keep_only(*kept: int) -> None:
    """Let go of the job's descriptors, so that whoever reads them sees the job close them."""
    try:
        inherited = [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        return
    for descriptor in set(inherited) - set(kept):
        with contextlib.suppress(OSError):
            if descriptor > 2:
                os.close(descriptor)
            else:
                nowhere = os.open(os.devnull, os.O_RDWR)
                if nowhere != descriptor:
                    os.dup2(nowhere, descriptor)
                    os.close(nowhere)


def _match_stops(supervisor: int, job: int, has_stopped_with_job: bool) -> None:
    if not processes.is_stopped(supervisor):
        job_control.lend_terminal(supervisor, job)
    elif not processes.is_stopped(job):
        with contextlib.suppress(OSError):
            if has_stopped_with_job:  # Somebody has continued or killed the job by its own pid.
                os.kill(supervisor, signal.SIGCONT)
            elif processes.is_stopped(supervisor):  # Still: a group is continued one by one.
                os.kill(job, signal.SIGSTOP)


def _serve(supervisor: int, job: int, questions: int, answers: int) -> NoReturn:
    try:
        _keep_only(questions, answers)
        poll, has_stopped_with_job = select.poll(), False
        poll.register(questions, select.POLLIN)
        while True:
            if not poll.poll(_POLL_MILLISECONDS):
                _match_stops(supervisor, job, has_stopped_with_job)
            elif not (message := os.read(questions, 1)):
                break
            elif message in (_STOPS_WITH_JOB, _RUNS_AGAIN):
                has_stopped_with_job = message == _STOPS_WITH_JOB
            else:
                also_came = signal.sigtimedwait([message[0]], _GROUP_DELAY_SECONDS)
                os.write(answers, b"y" if also_came else b"n")
        # The supervisor got SIGKILL, which without forkguard would have hit the job.
        os.kill(job, signal.SIGKILL)
    finally:
        os._exit(0)


class Witness:
    """If it cannot be started, or has died, it has received no signal."""

    def __init__(self, job: int) -> None:
        self.pid = 0
        supervisor = os.getpid()
        with contextlib.suppress(OSError):
            questions, self._questions = os.pipe()
            self._answers, answers = os.pipe()
            self.pid = os.fork() or _serve(supervisor, job, questions, answers)
            _keep_only(2, self._questions, self._answers)

    def _wake(self) -> bool:
        """It stays stopped when the group was stopped and the supervisor alone is continued."""
        is_stopped = processes.is_stopped(self.pid)
        if is_stopped:
            os.kill(self.pid, signal.SIGCONT)
        return is_stopped

    def _tell(self, message: bytes) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.pid and os.write(self._questions, message))
        return False

    def also_received(self, number: int) -> bool:
        if not self._tell(bytes([number])):
            return False
        poll, was_woken = select.poll(), False
        poll.register(self._answers, select.POLLIN)
        while not poll.poll(_POLL_MILLISECONDS):
            was_woken |= self._wake()
        has_received = os.read(self._answers, 1) == b"y"
        return has_received and not (was_woken and number == signal.SIGCONT)

    @contextlib.contextmanager
    def following_job(self) -> Iterator[None]:
        """Within this, a stopped supervisor is continued as soon as the job is."""
        self._tell(_STOPS_WITH_JOB)
        yield
        self._tell(_RUNS_AGAIN)

    def dismiss(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self.pid = 0
