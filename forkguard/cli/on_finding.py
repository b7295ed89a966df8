"""--on-finding: gives each of a run's findings to the user's command, once.

The shim asks for that by leaving a request: see csrc/output/on_finding.h.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Hashable, Iterator, Sequence

from forkguard._util.text import counted, digest
from forkguard.cli.common import say
from forkguard.config.settings import Settings
from forkguard.diagnosis import acceptance, merge
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import control_files
from forkguard.launch import hook, supervisor
from forkguard.records import reader, runs
from forkguard.render import report_json


def _identity(finding: Finding, findings: Sequence[Finding]) -> Hashable:
    """What stays the same as more ranks record it. A stall that comes back is new."""
    if finding.fork:
        first = finding.fork.first
        return finding.problem, finding.severity, first.action, finding.where or first.through
    if not finding.stall:
        return finding.problem, finding.ranks, finding.where
    if finding.severity == "error":
        return finding.ranks, sum(f.total for f in findings if f.stall and f.ranks == finding.ranks)
    return finding.ranks, tuple(entry.call.where for entry in finding.stall.waiting[:1])


def _tell(run: runs.Run, settings: Settings, stalls: Sequence[Finding] | None) -> None:
    assert settings.on_finding
    report = merge.merge(run.directory, reader.read_run(run), run=run.id, may_have_failed=False)
    findings = report.findings
    if stalls is not None:
        report = report._replace(findings=(*(one for one in findings if one.fork), *stalls))
    wanted = [one for one in acceptance.accept(report, settings).findings if not one.accepted]
    for position, finding in enumerate(wanted, 1):
        if not control_files.claim(run, f"told-{digest(ascii(_identity(finding, findings)))}"):
            continue
        result = hook.run(settings.on_finding, report_json.one_finding(report, finding))
        for line in result.output.splitlines():
            say(f"on-finding: {line}")
        if result.failure:
            say(f"the on-finding command {result.failure}. The finding is in {run.directory}")
        if result.has_timed_out and position < len(wanted):
            say(f"it was not run for up to {counted(len(wanted) - position, 'more finding')}")
            return


def tell_of_new_findings(
    run: runs.Run, settings: Settings, stalls: Sequence[Finding] | None
) -> None:
    """`stalls` are those that were reported, since others may lack dumps. None stands for all."""
    requests = control_files.finding_requests(run)
    while True:
        try:
            has_stall = any(name.startswith(control_files.STALL_REQUEST) for name in requests)
            _tell(run, settings, None if has_stall else stalls)
        except Exception as error:  # A bug of ours must not change the job's status.
            say(f"cannot run the on-finding command: {str(error) or type(error).__name__}")
        control_files.answer_finding_requests(run, requests)
        answered, requests = requests, control_files.finding_requests(run)
        if requests <= answered:
            return


class Dispatcher:
    """For `forkguard run`. It works in a child, so that signals still reach the job at once."""

    def __init__(self, settings: Settings, run: runs.Run) -> None:
        self._settings, self._run = settings, run
        self._child: int | None = None
        self._is_due = False
        self._stalls: list[Finding] = []

    def request(self, *stalls: Finding) -> None:
        """For a finding that `run` has made itself."""
        self._is_due = True
        self._stalls += stalls

    def _is_busy(self, flags: int) -> bool:
        with contextlib.suppress(ChildProcessError):  # The supervisor has reaped it.
            if self._child and not os.waitpid(self._child, flags)[0]:
                return True
        self._child = None
        return False

    def _start(self) -> None:
        def tell() -> int:
            tell_of_new_findings(self._run, self._settings, self._stalls)
            sys.stderr.flush()
            return 0

        with contextlib.suppress(OSError):  # The job may have used up the processes.
            self._child = supervisor.fork(tell)
            self._is_due, self._stalls = False, []

    def poll(self) -> None:
        if not self._is_busy(os.WNOHANG) and (
            self._is_due or control_files.finding_requests(self._run)
        ):
            self._start()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        with control_files.supervising(self._run, "hook-supervisor"):
            yield
        self._is_busy(0)
