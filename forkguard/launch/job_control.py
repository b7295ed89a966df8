"""Process groups and the terminal. The job is in the supervisor's group, unless it leaves."""

from __future__ import annotations

import contextlib
import os
import signal

from forkguard._util import processes


def has_split_group(supervisor: int, job: int) -> bool:
    """Whether the job has made a group of its own, where without us it would have led one already.

    `timeout` does so. The two groups then stand for the one that the shell knows.
    """
    with contextlib.suppress(OSError):
        return os.getpgid(supervisor) == supervisor and os.getpgid(job) == job
    return False


def lend_terminal(supervisor: int, job: int) -> bool:
    """Bring such a group to the foreground, if it has been stopped there. Return whether so."""
    if not has_split_group(supervisor, job):
        return False
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        members = [job, *map(int, processes.read(job, f"task/{job}/children").split())]
        is_ours = os.tcgetpgrp(terminal.fileno()) == supervisor
        if is_ours and any(map(processes.is_stopped, members)):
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
