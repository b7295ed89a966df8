"""The summary that `forkguard run` prints after the job."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from forkguard.cli.common import say, write
from forkguard.config import settings
from forkguard.diagnosis import merge
from forkguard.errors import InputError
from forkguard.records import kept_lines, reader, runs

if TYPE_CHECKING:
    from forkguard.diagnosis.endings.model import Ending
    from forkguard.diagnosis.model import Coverage


def _is_news(ending: Ending, coverage: Coverage) -> bool:
    """A lone process's traceback or status says it all, and whoever stopped a job knows that."""
    is_plain = ending.kind in ("rank-exception", "rank-exited-early")
    is_alone = len(coverage.ranks_seen) < 2 or ending.is_of_launcher
    return ending.kind != "cancelled" and not (is_plain and is_alone)


def summarise(
    run: runs.Run, config: settings.Settings, has_job_failed: bool, printed: set[str]
) -> bool:
    """Print the summary, if there is anything to say. Return whether --fail-on is reached."""
    try:
        files = reader.read_run(run)
    except InputError as error:
        files = []
        say(str(error))
    report = merge.merge(run.directory, files, run=run.id, may_have_failed=has_job_failed)
    kept_lines.save(run)
    if config.baseline or config.allow:
        from forkguard.diagnosis import acceptance

        report = acceptance.accept(report, config)
    # Healthy jobs start unguarded helpers all the time. Mention them only after a failure.
    may_have_missed = has_job_failed and report.coverage.unguarded
    is_news = report.ending and _is_news(report.ending, report.coverage)
    has_content = any((report.findings, report.notes, report.blindness, report.stale, is_news))
    if (has_content or may_have_missed or config.verbose) and not config.quiet:
        from forkguard.render import report_text

        write(sys.stderr, report_text.summarise(report, verbose=config.verbose, printed=printed))
    is_level_reached = report.reaches(config.fail_on or "never")
    if config.quiet and is_level_reached and report.blindness:
        say(report.blindness)  # Even with --quiet: nothing else would explain the exit status.
    return is_level_reached
