"""Ends a job whose ranks a refused fork has put out of step.

The rank that got the exception skipped the rest of its test, perhaps a collective that the others
now wait in. So each rank writes down how far it is, and that one looks whether they follow.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from time import monotonic, sleep

from forkguard._util import ranks
from forkguard._util.text import ranks_phrase
from forkguard.records import runs

PATIENCE = 10  # seconds
_END = 10**11


def _leave(reason: str) -> None:
    """MPI_Finalize would wait for the others too. The launcher ends them when we are gone."""
    print(f"forkguard: {reason}", file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)


class Ranks:
    def __init__(self, run: runs.Run) -> None:
        self._rank, size = ranks.rank_and_size()
        self._size = 0 if "PYTEST_XDIST_WORKER" in os.environ else size or 0
        self._position = 0
        self.has_refused = False
        self.trouble: str | None = None
        if self._size > 1:
            job = ranks.unique_job_identity() or ranks.recurring_job_identity()
            self._directory = runs.live_directory(run, f"pytest {job}")
            self._publish()

    def _publish(self) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(self._directory, 0o700, exist_ok=True)
            with open(f"{self._directory}/{self._rank}", "w") as file:
                file.write(str(self._position))

    def _has_followed(self, rank: int) -> bool:
        try:
            with open(f"{self._directory}/{rank}") as file:
                return int(file.read()) >= self._position
        except (OSError, ValueError):
            return False

    def _move_to(self, position: int, must_wait: bool) -> None:
        if self._size < 2 or self.trouble:
            return
        self._position = position
        self._publish()
        behind = [rank for rank in range(self._size) if rank != self._rank] if must_wait else []
        deadline = monotonic() + PATIENCE
        while behind := [rank for rank in behind if not self._has_followed(rank)]:
            if monotonic() > deadline:
                self.trouble = (
                    f"rank {self._rank} ends the job: after its fork was refused, "
                    f"{ranks_phrase(behind)} did not follow in {PATIENCE} s and may wait for it"
                )
                return
            sleep(0.05)

    def finish_test(self, *, was_cut_short: bool) -> None:
        self._move_to(self._position + 1, was_cut_short)

    def close(self) -> None:
        # With no test begun, the collection or a conftest file has failed, maybe only here.
        error_stopped_us = self.has_refused and self._position == 0
        self._move_to(_END, error_stopped_us)
        if self.trouble:
            atexit.register(_leave, self.trouble)
