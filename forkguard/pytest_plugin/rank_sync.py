"""Ends the job if a refused fork leaves the other ranks waiting for this one.

The rank that got the exception skipped the rest of its test, which may include a collective. So
each rank writes its count of finished tests to a file, and the refused rank checks the others'.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from time import monotonic, sleep

from forkguard._util import files, ranks
from forkguard._util.text import ranks_phrase
from forkguard.records import runs

TIMEOUT_SECONDS = 10
_SESSION_END = 10**11


def _exit_now(reason: str) -> None:
    """Skip MPI_Finalize, which would wait for the other ranks. The launcher then ends them."""
    print(f"forkguard: {reason}", file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)


class RankSync:
    def __init__(self, run: runs.Run) -> None:
        self._rank, size = ranks.rank_and_size()
        self._size = 0 if "PYTEST_XDIST_WORKER" in os.environ else size or 0
        self._position = 0
        self.had_refusal = False
        self.exit_reason: str | None = None
        if self._size > 1:
            job = ranks.unique_job_identity() or ranks.recurring_job_identity()
            self._directory = runs.live_directory(run, f"pytest {job}")
            self._publish()

    def _publish(self) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(self._directory, 0o700, exist_ok=True)
            with open(f"{self._directory}/{self._rank}", "w") as file:
                file.write(str(self._position))

    def _has_caught_up(self, rank: int) -> bool:
        position = files.read(f"{self._directory}/{rank}")
        return position.isdigit() and int(position) >= self._position

    def _move_to(self, position: int, must_wait: bool) -> None:
        if self._size < 2 or self.exit_reason:
            return
        self._position = position
        self._publish()
        behind = [rank for rank in range(self._size) if rank != self._rank] if must_wait else []
        deadline = monotonic() + TIMEOUT_SECONDS
        while behind := [rank for rank in behind if not self._has_caught_up(rank)]:
            if monotonic() > deadline:
                self.exit_reason = (
                    f"rank {self._rank} ends the job: its fork was refused, and "
                    f"{ranks_phrase(behind)} did not finish the test within {TIMEOUT_SECONDS} s, "
                    "perhaps because of a collective that this rank skipped"
                )
                return
            sleep(0.05)

    def finish_test(self, *, was_interrupted: bool) -> None:
        self._move_to(self._position + 1, was_interrupted)

    def close(self) -> None:
        # If no test has finished, collection or a conftest file failed, perhaps only on this rank.
        failed_early = self.had_refusal and self._position == 0
        self._move_to(_SESSION_END, failed_early)
        if self.exit_reason:
            atexit.register(_exit_now, self.exit_reason)
