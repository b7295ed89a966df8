"""The part of `forkguard run` that reports a stall as it happens, and ends the job."""

from __future__ import annotations

import contextlib
import sys
from typing import Callable, Iterator

from forkguard.cli.common import say, write
from forkguard.config.settings import Settings
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import live
from forkguard.diagnosis.stalls.lookout import Lookout
from forkguard.launch import ending, supervisor
from forkguard.records import runs
from forkguard.render import stall_text

STALLED = 124  # as timeout(1)


def supervise(
    become_job: Callable[[], int], environment: dict[str, str], chosen: Settings, run: runs.Run
) -> tuple[supervisor.Ending, set[str]]:
    """Return how the job ended, and the titles of the findings that were printed."""

    def tell(finding: Finding) -> None:
        write(sys.stderr, stall_text.news(finding, verbose=chosen.verbose))

    if chosen.kill_on_stall:
        environment[ending.MARK] = ending.own_mark()
    lookout = Lookout(run, chosen.stall_after, chosen.kill_on_stall, tell)
    has_complained = False

    @contextlib.contextmanager
    def surviving_failure() -> Iterator[None]:
        """The job runs on and keeps its status, whatever befalls its records or our code."""
        nonlocal has_complained
        try:
            yield
        except Exception as error:
            if not has_complained:
                say(f"cannot follow the job's stalls: {str(error) or type(error).__name__}")
            has_complained = True

    def look(job: int) -> None:
        with surviving_failure():
            lookout.look(job)
        if lookout.must_end_job and chosen.kill_on_stall:
            with surviving_failure():
                ending.end(job, are_ranks_leaving=live.read_bell(run).phase == live.ENDING)

    with live.supervising(run):
        ended = supervisor.supervise(become_job, look)
    with surviving_failure():
        lookout.look_back()
    if lookout.must_end_job and chosen.kill_on_stall:
        ended = supervisor.Ending(STALLED)
        with surviving_failure():
            ending.end(None, are_ranks_leaving=False)
    return ended, lookout.told_titles
