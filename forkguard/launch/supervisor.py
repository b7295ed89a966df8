"""Runs a job as our child and waits for it, as unobtrusively as a parent can.

The job stays in our process group, so it keeps the terminal and job control works. A signal that
is sent to us alone is passed on. One that is sent to the whole group, as Ctrl-C is, has reached the
job already, and a second copy would make mpirun skip its clean-up. The kernel does not say which
kind a signal is, so an idle third process, the witness, sits in the group to tell.
"""

from __future__ import annotations

import contextlib
import os
import signal
from typing import Callable, NamedTuple, NoReturn

_STOP_SIGNALS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_WATCHED = {int(number) for number in signal.valid_signals()} - {signal.SIGKILL, signal.SIGSTOP}

# The kernel signals a group's members one after another.
_GROUP_DELAY_SECONDS = 0.02
_LOOK_SECONDS = 0.2


class Ending(NamedTuple):
    status: int  # as a shell would give it
    was_interrupted: bool  # Ctrl-C, or its like, reached the whole group and ended the job.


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


class _Witness:
    def __init__(self, job: int) -> None:
        questions, self._questions = os.pipe()
        self._answers, answers = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            self._serve(job, questions, answers)
        _keep_only(2, self._questions, self._answers)

    @staticmethod
    def _serve(job: int, questions: int, answers: int) -> NoReturn:
        try:
            _keep_only(questions, answers)
            while question := os.read(questions, 1):
                also_came = signal.sigtimedwait([question[0]], _GROUP_DELAY_SECONDS)
                os.write(answers, b"y" if also_came else b"n")
            # The supervisor got SIGKILL, which without forkguard would have hit the job.
            os.kill(job, signal.SIGKILL)
        finally:
            os._exit(0)

    def also_received(self, number: int) -> bool:
        try:
            os.write(self._questions, bytes([number]))
            return os.read(self._answers, 1) == b"y"
        except OSError:
            return False

    def dismiss(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


def _stop_like(number: int) -> None:
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _relay_until_exit(
    job: int, witness: _Witness | None, look: Callable[[int], None] | None
) -> set[int]:
    """Return the signals that went to the whole group."""
    group_signals = set()
    while not os.waitid(os.P_PID, job, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if look:
            look(job)
        received = (
            signal.sigtimedwait(_WATCHED, _LOOK_SECONDS) if look else signal.sigwaitinfo(_WATCHED)
        )
        if not received:
            continue
        number = received.si_signo
        if number == signal.SIGCHLD or received.si_pid == os.getpid():
            continue
        went_to_group = witness is not None and witness.also_received(number)
        if went_to_group:
            group_signals.add(number)
        has_reached_job = went_to_group and os.getpgid(job) == os.getpgrp()
        # A job that signals its parent does not mean itself.
        if not has_reached_job and received.si_pid != job:
            with contextlib.suppress(PermissionError):
                os.kill(job, number)
        if number in _STOP_SIGNALS:
            _stop_like(number)
    return group_signals


def supervise(become_job: Callable[[], int], look: Callable[[int], None] | None = None) -> Ending:
    """Call `become_job` in a child and wait for it.

    `become_job` execs, or else returns the status to exit with. `look` is called with the job's
    pid several times a second.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignored, it would lose the status.
    job = os.fork()
    if job == 0:
        status = 125
        try:
            signal.signal(signal.SIGCHLD, on_child)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            status = become_job()
        finally:
            os._exit(status)

    witness = None
    with contextlib.suppress(OSError):  # Without one, every signal is passed on.
        witness = _Witness(job)
    group_signals = _relay_until_exit(job, witness, look)
    # The job is reaped last, so that its pid cannot be reused while the witness knows it.
    if witness:
        witness.dismiss()
    status = os.waitpid(job, 0)[1]

    # What ended the job must not cut the summary short.
    while late := signal.sigtimedwait(_WATCHED, 0):
        group_signals.add(late.si_signo)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if not os.WIFSIGNALED(status):
        return Ending(os.WEXITSTATUS(status), was_interrupted=False)
    number = os.WTERMSIG(status)
    return Ending(128 + number, number == signal.SIGINT and number in group_signals)


def die_of_interrupt() -> None:
    """A shell leaves its loop or script after Ctrl-C only if the command dies of it too."""
    has_shell_above = os.getsid(0) != os.getpid()
    if has_shell_above:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
