"""The part of `forkguard run` that reports a stall as it happens, and ends the job."""

from __future__ import annotations

import sys
from typing import Callable

from forkguard import runs
from forkguard.cli.common import say, write
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import live
from forkguard.diagnosis.stalls.lookout import Lookout
from forkguard.errors import ForkguardError
from forkguard.launch import ending, supervisor
from forkguard.render import stall_text
from forkguard.settings import Settings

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
    troubles: set[str] = set()

    def look(job: int) -> None:
        try:
            lookout.look(job)
        except (ForkguardError, OSError) as error:  # The job runs on, whatever befalls its records.
            if not troubles:
                say(f"cannot follow the job's stalls: {error}")
            troubles.add(str(error))
        if lookout.must_end_job and chosen.kill_on_stall:
            ending.end(job, are_ranks_leaving=live.read_bell(run).phase == live.ENDING)

    with live.supervising(run):
        ended = supervisor.supervise(become_job, look)
    lookout.look_back()
    if lookout.must_end_job and chosen.kill_on_stall:
        ending.end(None, are_ranks_leaving=False)
        ended = supervisor.Ending(STALLED, was_interrupted=False)
    return ended, lookout.told_titles
