"""The summary that ends `forkguard run`, and its gate."""

from __future__ import annotations

import sys

from forkguard.cli.common import say, write
from forkguard.config import settings
from forkguard.diagnosis import merge
from forkguard.errors import InputError
from forkguard.records import reader, runs


def summarise(
    run: runs.Run, chosen: settings.Settings, has_job_failed: bool, told: set[str]
) -> bool:
    """Return whether --fail-on is reached."""
    try:
        files = reader.read_run(run)
    except InputError as error:
        files = []
        say(str(error))
    report = merge.merge(run.directory, files, run=run.id)
    if chosen.baseline or chosen.allow:
        from forkguard.diagnosis import acceptance

        report = acceptance.accept(report, chosen)
    # Healthy jobs start unguarded helpers all the time. After a failure they are suspects.
    has_suspects = has_job_failed and report.coverage.unguarded
    has_news = report.findings or report.notes or has_suspects or report.blindness or report.stale
    if (has_news or chosen.verbose) and not chosen.quiet:
        from forkguard.render import as_text

        write(sys.stderr, as_text.summarise(report, verbose=chosen.verbose, told=told))
    is_level_reached = report.reaches(chosen.fail_on or "never")
    if chosen.quiet and is_level_reached and report.blindness:  # The job's log has no word of it.
        say(report.blindness)
    return is_level_reached
