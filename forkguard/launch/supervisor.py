"""Runs a job as our child and waits for it, as unobtrusively as a parent can.

The job stays in our process group, so it keeps the terminal. We stop when it stops, and die of the
signal that it dies of, so our caller sees what it would have seen of the job.

A signal that is sent to us alone is passed on. One that is sent to the whole group, as Ctrl-C is,
has reached the job already, and a second copy would make mpirun skip its clean-up.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Callable, NamedTuple, NoReturn

from forkguard._util import processes
from forkguard.launch import job_control
from forkguard.launch.witness import Witness

_WATCHED = {int(number) for number in signal.valid_signals()} - {signal.SIGKILL, signal.SIGSTOP}
_INTERRUPTS = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP}
_LOOK_SECONDS = 0.2


class Ending(NamedTuple):
    status: int  # as a shell would give it
    fatal_signal: int = 0
    has_core: bool = False


def _ending(status: int) -> Ending:
    if os.WIFSIGNALED(status):
        return Ending(128 + os.WTERMSIG(status), os.WTERMSIG(status), os.WCOREDUMP(status))
    return Ending(os.WEXITSTATUS(status))


def _next_signal(seconds: float | None) -> signal.struct_siginfo | None:
    if seconds is None:
        return signal.sigwaitinfo(_WATCHED)
    deadline = time.monotonic() + seconds
    received = signal.sigtimedwait(_WATCHED, seconds)
    # If we were stopped past the deadline, CPython returns uninitialised memory.
    was_stopped = time.monotonic() > deadline and signal.SIGCONT in signal.sigpending()
    return None if was_stopped else received


def _relay(received: signal.struct_siginfo, job: int, witness: Witness) -> None:
    number = received.si_signo
    if number == signal.SIGCHLD or received.si_pid in (os.getpid(), witness.pid or -1):
        return
    went_to_group = witness.also_received(number)
    has_reached_job = went_to_group and os.getpgid(job) == os.getpgrp()
    # The witness may have passed a SIGSTOP on after the group was continued.
    is_left_stopped = number == signal.SIGCONT and processes.is_stopped(job)
    # A job that signals its parent does not mean itself.
    if is_left_stopped or (not has_reached_job and received.si_pid != job):
        is_for_group = went_to_group and job_control.has_split_group(os.getpid(), job)
        with contextlib.suppress(OSError):
            os.kill(-job if is_for_group else job, number)


def _follow_stop(job: int, witness: Witness) -> None:
    stop = None
    with contextlib.suppress(ChildProcessError):  # It has just exited.
        stop = os.waitid(os.P_PID, job, os.WSTOPPED | os.WNOHANG)
    if not stop:
        return
    wants_terminal = stop.si_status in (signal.SIGTTIN, signal.SIGTTOU)
    if not (wants_terminal and job_control.lend_terminal(os.getpid(), job)):
        with witness.following_job():
            # A pending SIGCONT is for the job, and stopping would discard it.
            if signal.SIGCONT not in signal.sigpending():
                job_control.raise_unhandled(stop.si_status)


def _has_exited(job: int, witness: Witness) -> bool:
    """Reap the other children: as a container's first process, we inherit the job's orphans."""
    while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if child.si_pid == job:
            return True
        if child.si_pid == witness.pid:
            witness.dismiss()
        else:
            os.waitpid(child.si_pid, 0)
    return False


def _fork(function: Callable[[], int]) -> int:
    child = os.fork()
    if child == 0:
        status = 125
        try:
            status = function()
        finally:
            os._exit(status)
    return child


def supervise(become_job: Callable[[], int], look: Callable[[int], None] | None = None) -> Ending:
    """Call `become_job` in a child and wait for it. Signals stay blocked from here on.

    `become_job` execs, or else returns the status to exit with. `look` is called with the job's
    pid several times a second.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignored, it would lose the status.

    def start() -> int:
        signal.signal(signal.SIGCHLD, on_child)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return become_job()

    job = _fork(start)
    witness = Witness(job)
    while not _has_exited(job, witness):
        _follow_stop(job, witness)
        if look:
            look(job)
        received = _next_signal(_LOOK_SECONDS if look else None)
        if received:
            _relay(received, job, witness)
    # The job is reaped last, so that its pid cannot be reused while the witness knows it.
    witness.dismiss()
    return _ending(os.waitpid(job, 0)[1])


def call_in_child(function: Callable[[], int]) -> Ending:
    """After the job, do work whose crash, lack of memory or interruption must not be ours."""
    while signal.sigtimedwait(_WATCHED, 0):  # What ended the job must not cut the work short.
        pass
    child = _fork(function)
    while not (result := os.waitpid(child, os.WNOHANG))[0]:
        if signal.sigwaitinfo({signal.SIGCHLD, *_INTERRUPTS}).si_signo != signal.SIGCHLD:
            os.kill(child, signal.SIGKILL)
    return _ending(result[1])


def can_die_of_signal() -> bool:
    """A session's leader has no shell above it to say "Killed", and pid 1 cannot kill itself."""
    return os.getpid() not in (1, os.getsid(0))


def exit_as(ending: Ending) -> NoReturn:
    """Skip Python's own exit, at which a failed flush or PYTHONINSPECT could change the status."""
    if ending.fatal_signal and can_die_of_signal():
        with contextlib.suppress(ImportError, OSError, ValueError):
            import resource

            # Our core must not replace the job's. Only a limit of 1 stops a piped one too.
            hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
            resource.setrlimit(resource.RLIMIT_CORE, (int(hard != 0), hard))
            job_control.raise_unhandled(ending.fatal_signal)
    os._exit(ending.status)
