"""Does the work of `forkguard run` for all ranks, where none waits outside the launcher."""

from __future__ import annotations

import sys
import time

from forkguard.cli.common import say, write
from forkguard.config import hook, settings
from forkguard.diagnosis.model import Finding
from forkguard.diagnosis.stalls import control_files
from forkguard.records import runs
from forkguard.render import stall_text

_POLL_SECONDS = 0.1
_POLLS_AT_STOP = 4  # The ranks end 0.8 s after SIGTERM: see csrc/stalls/watchdog.c.


def _report_stall(run: runs.Run, occasion: str, verbose: bool) -> list[Finding]:
    from forkguard.diagnosis.stalls.monitor import Monitor  # It needs psutil, and a fork does not.

    reported = []

    def report(finding: Finding) -> None:
        stall = finding.stall
        if not stall or stall.outcome in ("cleared", "ended"):  # The ranks print those.
            return
        if not stall.is_idle or control_files.claim(run, "idle-reported"):
            write(sys.stderr, stall_text.live_report(finding, verbose=verbose))
            reported.append(finding)

    monitor = Monitor(run, report)
    if occasion == "stall":
        while (now := control_files.read_announcement(run)).phase and not monitor.follow(now):
            time.sleep(_POLL_SECONDS)
    elif occasion == "idle":
        monitor.report_idleness()
    else:
        for _ in range(_POLLS_AT_STOP):
            if monitor.has_every_dump(None):
                break
            time.sleep(_POLL_SECONDS)
        monitor.report_new()
    return reported


def main(directory: str, run_id: str, occasion: str, verbose: str = "") -> None:
    """`occasion` is "stall", "idle", "stop" or "finding"."""
    run = runs.locate(run_id, directory)
    stalls = [] if occasion == "finding" else _report_stall(run, occasion, bool(verbose))
    inherited = hook.inherited()
    if isinstance(inherited, hook.Hook):
        from forkguard.cli.on_finding import tell_of_new_findings

        chosen = settings.resolve({"on_finding": inherited}, complain=lambda e: say(str(e)))
        tell_of_new_findings(run, chosen, stalls)
