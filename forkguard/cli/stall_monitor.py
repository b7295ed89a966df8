"""The part of `forkguard run` that reports a stall as it happens, and ends the job."""

from __future__ import annotations

import contextlib
import sys
from typing import Callable, Iterator

from forkguard.cli.common import say, write
from forkguard.config.settings import Settings
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import control_files
from forkguard.diagnosis.stalls.deaths import DeathWatch
from forkguard.diagnosis.stalls.monitor import Monitor
from forkguard.launch import supervisor, termination
from forkguard.records import runs
from forkguard.render import stall_text

_STALLED_STATUS = 124  # as timeout(1)
_POLL_SECONDS = 0.2


def supervise(
    become_job: Callable[[], int],
    environment: dict[str, str],
    chosen: Settings,
    run: runs.Run,
    poll_others: Callable[[int], None],
    on_stall: Callable[[Finding], None],
) -> tuple[supervisor.Ending, set[str]]:
    """Return how the job ended, and the titles of the findings that were printed."""

    def report(finding: Finding) -> None:
        write(sys.stderr, stall_text.live_report(finding, verbose=chosen.verbose))
        on_stall(finding)

    if chosen.kill_on_stall:
        environment.update(termination.JOB_MARKER)
    monitor = Monitor(run, report)
    deaths = DeathWatch(monitor, chosen.stall_after, chosen.kill_on_stall)
    stale = control_files.read_announcement(run)  # left by an earlier job of this run
    has_warned = False

    @contextlib.contextmanager
    def errors_as_warnings() -> Iterator[None]:
        """Unreadable records or a bug of ours must not stop the job or change its status."""
        nonlocal has_warned
        try:
            yield
        except Exception as error:
            if not has_warned:
                say(f"cannot monitor the job for stalls: {str(error) or type(error).__name__}")
            has_warned = True

    def are_ranks_exiting() -> bool:
        """For good: a launcher that starts them again is left alone."""
        return chosen.kill_on_stall and monitor.announcement.phase == control_files.KILLING

    def follow_ranks() -> None:
        announcement = control_files.read_announcement(run)
        if announcement.stall and announcement != stale and not are_ranks_exiting():
            monitor.follow(announcement)

    def poll(job: int) -> None:
        with errors_as_warnings():
            follow_ranks()
            monitor.follow_idleness()
            deaths.poll(job)
        poll_others(job)
        if are_ranks_exiting() or deaths.must_end_job:
            with errors_as_warnings():
                termination.terminate_job(job, are_ranks_exiting=are_ranks_exiting())

    with control_files.supervising(run):
        ended = supervisor.supervise(become_job, poll, _POLL_SECONDS)
    with errors_as_warnings():
        follow_ranks()  # The ranks may have ended the job since the last poll.
    if are_ranks_exiting() or deaths.must_end_job:
        ended = supervisor.Ending(_STALLED_STATUS)
        with errors_as_warnings():
            termination.terminate_job(None, are_ranks_exiting=False)
    return ended, monitor.reported_titles
