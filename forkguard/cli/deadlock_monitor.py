"""The part of `forkguard run` that reports a deadlocked child while the job hangs."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import TYPE_CHECKING, Any, Callable, Hashable

from forkguard.cli.common import say, write
from forkguard.config.settings import Settings
from forkguard.records import runs

if TYPE_CHECKING:
    from forkguard.diagnosis.deadlock_observer import Observer

LOOK_SECONDS = 2.5  # Mirrored in csrc/threads/observer.h.


class DeadlockMonitor:
    """It imports nothing before its first look, which a short job never gets to."""

    def __init__(self, settings: Settings, run: runs.Run, on_record: Callable[[], None]) -> None:
        self._settings, self._run, self._on_record = settings, run, on_record
        self._observer: Observer | None = None
        self._due = time.monotonic() + LOOK_SECONDS
        self._printed: set[Hashable] = set()

    def _report(self, records: list[dict[str, Any]]) -> None:
        from forkguard.diagnosis import acceptance, merge
        from forkguard.records.reader import RecordFile
        from forkguard.records.runs.writing import write_observations
        from forkguard.render import report_text

        with contextlib.suppress(OSError):  # The message matters more than the record.
            write_observations(self._run, records)
        file = RecordFile(self._run.directory)
        file.run = self._run.id
        for record in records:
            file.add(record)
        report = merge.merge(self._run.directory, [file], run=self._run.id, may_have_failed=False)
        for finding in acceptance.accept(report, self._settings).findings:
            key = finding.where, finding.title, finding.trip and finding.trip.runtime
            if key not in self._printed and not finding.accepted:
                self._printed.add(key)
                write(sys.stderr, report_text.live_report(finding))

    def _look(self) -> None:
        from forkguard.diagnosis.deadlock_observer import Observer

        self._observer = self._observer or Observer(self._run)
        if records := self._observer.look():
            self._report(records)
            self._on_record()

    def poll(self, _job: int) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + LOOK_SECONDS * 0.95  # A poll may come a moment early.
        try:
            self._look()
        except Exception as error:  # A bug of ours must not stop the job or change its status.
            say(f"cannot look for deadlocked children: {str(error) or type(error).__name__}")
            self._due = float("inf")
