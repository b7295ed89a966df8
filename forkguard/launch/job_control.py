"""Process groups and the terminal. The job is in the supervisor's group, unless it leaves."""

from __future__ import annotations

import contextlib
import os
import signal

from forkguard._util import processes


def has_split_group(supervisor: int, job: int) -> bool:
    """Whether the job has left our process group for a new one, as `timeout` does.

    Without forkguard the job would have been the group's leader, and its setpgid would have changed
    nothing. So the two groups must act as the one that the shell knows.
    """
    with contextlib.suppress(OSError):
        return os.getpgid(supervisor) == supervisor and os.getpgid(job) == job
    return False


def move_job_to_foreground(supervisor: int, job: int) -> bool:
    """Give our terminal to a split group that was stopped for using it. Return whether we did."""
    if not has_split_group(supervisor, job):
        return False
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        # This is polled, so it avoids psutil, which reads all of /proc to find children.
        members = [job, *map(int, processes.read(job, f"task/{job}/children").split())]
        is_foreground = os.tcgetpgrp(terminal.fileno()) == supervisor
        if is_foreground and any(map(processes.is_stopped, members)):
            os.tcsetpgrp(terminal.fileno(), job)
            os.killpg(job, signal.SIGCONT)
            return True
    return False


def raise_unhandled(number: int) -> None:
    """Take a blocked signal's default action: to die, or to stop until continued."""
    if number not in (signal.SIGKILL, signal.SIGSTOP):
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
