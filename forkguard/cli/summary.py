"""The summary that `forkguard run` prints after the job."""

from __future__ import annotations

import sys
from typing import Container

from forkguard.cli.common import say, write
from forkguard.config import settings
from forkguard.diagnosis import merge, run_summary
from forkguard.errors import InputError
from forkguard.launch import supervisor
from forkguard.records import kept_lines, reader, runs
from forkguard.records.runs import listing


def summarise(
    run: runs.Run,
    config: settings.Settings,
    result: supervisor.Ending,
    printed: set[str],
    earlier: Container[str],
) -> bool:
    """Print the summary, if there is anything to say. Return whether --fail-on is reached.

    `earlier` names the files of the commands that were in this run before ours.
    """
    try:
        with reader.reading(run.directory):
            stored = listing.of_run(run)
        extent = run_summary.extent_of(stored)
        files = reader.read_named(run.directory, (n for n in stored.names if n.text not in earlier))
    except InputError as error:
        files = []
        say(str(error))
    has_job_failed = result.status != 0
    report = merge.merge(run.directory, files, run=run.id, may_have_failed=has_job_failed)
    kept_lines.save(run)
    if config.baseline or config.allow:
        from forkguard.diagnosis import acceptance

        report = acceptance.accept(report, config)
    if files and run.id != runs.inherited_id():
        run_summary.save_at_end(stored, extent, files, report, has_job_failed)
    # Healthy jobs start unguarded helpers all the time. Mention them only after a failure.
    may_have_missed = has_job_failed and report.coverage.unguarded
    is_news = report.ending and report.ending.is_news(len(report.coverage.ranks_seen))
    has_content = any((report.findings, report.notes, report.blindness, report.stale, is_news))
    if (has_content or may_have_missed or config.verbose) and not config.quiet:
        from forkguard.render import report_text

        write(sys.stderr, report_text.summarise(report, verbose=config.verbose, printed=printed))
    is_level_reached = report.reaches(config.fail_on or "never")
    if config.quiet and is_level_reached and report.blindness:
        say(report.blindness)  # Even with --quiet: nothing else would explain the exit status.
    return is_level_reached
