"""Runs a job as our child and waits for it, without changing how it gets signals.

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
from forkguard.launch.group_watcher import GroupWatcher

_CATCHABLE = {int(number) for number in signal.valid_signals()} - {signal.SIGKILL, signal.SIGSTOP}
_INTERRUPTS = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP}


class Ending(NamedTuple):
    status: int  # As a shell reports it.
    fatal_signal: int = 0
    has_core: bool = False
    stopped_at: float | None = None  # when somebody outside the job first asked it to stop


def _decode_status(status: int) -> Ending:
    if os.WIFSIGNALED(status):
        return Ending(128 + os.WTERMSIG(status), os.WTERMSIG(status), os.WCOREDUMP(status))
    return Ending(os.WEXITSTATUS(status))


def _next_signal(seconds: float) -> signal.struct_siginfo | None:
    deadline = time.monotonic() + seconds
    received = signal.sigtimedwait(_CATCHABLE, seconds)
    # If this process was stopped past the deadline, sigtimedwait returns uninitialised memory.
    was_stopped = time.monotonic() > deadline and signal.SIGCONT in signal.sigpending()
    return None if was_stopped else received


def _forward_signal(received: signal.struct_siginfo, job: int, watcher: GroupWatcher) -> None:
    number = received.si_signo
    if number == signal.SIGCHLD or received.si_pid in (os.getpid(), watcher.pid or -1):
        return
    went_to_group = watcher.also_received(number)
    has_reached_job = went_to_group and os.getpgid(job) == os.getpgrp()
    # The watcher may have passed a SIGSTOP on after the group was continued.
    is_left_stopped = number == signal.SIGCONT and processes.is_stopped(job)
    # A signal that the job sent to its parent must not go back to the job.
    if is_left_stopped or (not has_reached_job and received.si_pid != job):
        is_for_group = went_to_group and job_control.has_split_group(os.getpid(), job)
        with contextlib.suppress(OSError):
            os.kill(-job if is_for_group else job, number)


def _stop_if_job_stopped(job: int, watcher: GroupWatcher) -> None:
    """Stop when the job has stopped, so that the shell sees it."""
    stop = None
    with contextlib.suppress(ChildProcessError):  # It has just exited.
        stop = os.waitid(os.P_PID, job, os.WSTOPPED | os.WNOHANG)
    if not stop:
        return
    wants_terminal = stop.si_status in (signal.SIGTTIN, signal.SIGTTOU)
    if not (wants_terminal and job_control.move_job_to_foreground(os.getpid(), job)):
        with watcher.stopped_with_job():
            # Stopping would discard a pending SIGCONT, which the job has yet to get.
            if signal.SIGCONT not in signal.sigpending():
                job_control.raise_unhandled(stop.si_status)


def _has_exited(job: int, watcher: GroupWatcher) -> bool:
    """Also reaps other children: as pid 1 of a container, we inherit the job's orphans."""
    while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if child.si_pid == job:
            return True
        if child.si_pid == watcher.pid:
            watcher.close()
        else:
            os.waitpid(child.si_pid, 0)
    return False


def fork(function: Callable[[], int]) -> int:
    child = os.fork()
    if child == 0:
        status = 125
        try:
            status = function()
        finally:
            os._exit(status)
    return child


def supervise(exec_job: Callable[[], int], poll: Callable[[int], None], seconds: float) -> Ending:
    """Call `exec_job` in a child and wait for it. Signals stay blocked from here on.

    `exec_job` does not return, except with the status to exit with. `poll` is called with the
    job's pid after each signal, and after `seconds` without one.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CATCHABLE)
    # SIG_IGN would discard the job's status.
    sigchld_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def start() -> int:
        signal.signal(signal.SIGCHLD, sigchld_handler)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return exec_job()

    job = fork(start)
    watcher = GroupWatcher(job)
    stopped_at = None
    while not _has_exited(job, watcher):
        _stop_if_job_stopped(job, watcher)
        poll(job)
        received = _next_signal(seconds)
        if received:
            if received.si_signo in _INTERRUPTS and not stopped_at:
                stopped_at = time.time()
            _forward_signal(received, job, watcher)
    # The job is reaped last, so that its pid cannot be reused while the watcher knows it.
    watcher.close()
    if not stopped_at and _INTERRUPTS & signal.sigpending():
        stopped_at = time.time()
    return _decode_status(os.waitpid(job, 0)[1])._replace(stopped_at=stopped_at)


def call_in_child(function: Callable[[], int]) -> Ending:
    """Call it in a child, so that its crash or interruption cannot change our exit status."""
    while signal.sigtimedwait(_CATCHABLE, 0):  # Discard the signals that ended the job.
        pass
    child = fork(function)
    while not (result := os.waitpid(child, os.WNOHANG))[0]:
        if signal.sigwaitinfo({signal.SIGCHLD, *_INTERRUPTS}).si_signo != signal.SIGCHLD:
            os.kill(child, signal.SIGKILL)
    return _decode_status(result[1])


def can_die_of_signal() -> bool:
    """Pid 1 cannot kill itself, and a session leader has no shell above it to print "Killed"."""
    return os.getpid() not in (1, os.getsid(0))


def exit_as(result: Ending) -> NoReturn:
    """Exit as the job did. In a normal exit, a failed flush or PYTHONINSPECT changes the status."""
    if result.fatal_signal and can_die_of_signal():
        with contextlib.suppress(ImportError, OSError, ValueError):
            import resource

            # Our core dump must not replace the job's. A limit of 1, unlike 0, stops piped ones.
            hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
            resource.setrlimit(resource.RLIMIT_CORE, (int(hard != 0), hard))
            job_control.raise_unhandled(result.fatal_signal)
    os._exit(result.status)
