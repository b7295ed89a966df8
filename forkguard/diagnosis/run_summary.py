"""What `forkguard runs` shows of one run.

It is kept beside the records, with their number and size. While those are the same, the records
need not be read again.
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any, Sequence

from forkguard._util import processes
from forkguard._util.files import read
from forkguard._util.launchers import LAUNCHERS
from forkguard.diagnosis import merge
from forkguard.diagnosis.coverage import headers_of
from forkguard.diagnosis.model import Report
from forkguard.records import reader, sites
from forkguard.records.reader import RecordFile
from forkguard.records.runs.listing import StoredRun
from forkguard.records.sites import optional, required

FORMAT = 1
RUNNING, SUCCEEDED, FAILED, UNKNOWN = "running", "succeeded", "failed", "unknown"
_LARGEST_FILE = 16 << 20
_FRAMEWORK_SCRIPTS = {
    *(script for launcher in LAUNCHERS for script in launcher.scripts),
    *("accelerate", "default_worker.py", "setup_worker.py", "submitit.core._submit"),
}


class Summary:
    """It checks its fields, which may come from a damaged file. runs.schema.json has them."""

    def __init__(self, fields: Any, directory: str) -> None:
        self.id, self.directory = optional(fields, "id", str), directory
        self.started = required(fields, "started_us", int) / 1e6
        self.uid = optional(fields, "uid", int)
        self.jobs = [str(job) for job in required(fields, "jobs", list)]
        self.program = optional(fields, "program", str)
        self.ended = required(fields, "ended", str)
        self.blind = optional(fields, "blind", str)
        self.findings = [BriefFinding(one) for one in required(fields, "findings", list)]


class BriefFinding:
    def __init__(self, fields: Any) -> None:
        self.problem, self.severity = (required(fields, k, str) for k in ("problem", "severity"))
        self.title, self.where = required(fields, "title", str), sites.read_where(fields)
        self.accepted = optional(fields, "accepted", str)
        self.count = required(fields, "count", int)


def _program(files: Sequence[RecordFile]) -> str | None:
    """Prefer what a rank runs to what starts it, and a script to its interpreter."""
    started = [file for file in files if file.header and not file.header.is_forked]
    working = headers_of(file for file in started if file.has_job_library)
    headers = sorted(headers_of(started), key=lambda header: header.time)
    ranks = [header for header in headers if header.rank is not None]
    scripts = [header.script for header in (*working, *ranks, *headers) if header.script]
    scripts.sort(key=lambda script: script in _FRAMEWORK_SCRIPTS)
    programs = (os.path.basename(header.program) for header in (*working, *ranks, *headers))
    return next(iter(scripts), None) or next(programs, None)


def _ended(files: Sequence[RecordFile], report: Report) -> str:
    from forkguard.diagnosis import fates

    headers = sorted(headers_of(files), key=lambda header: header.time)
    job = max((file.ends.job for file in files if file.ends.job), default=None)
    # What a finished command has left in the background does not count, unless it is a new rank.
    later = [h for h in headers if not job or (h.time > job.time and h.rank is not None)]
    if any(processes.is_here(h.identity[0]) and processes.is_alive(*h.identity[1:]) for h in later):
        return RUNNING
    if report.ending:
        return report.ending.kind
    ends = [fate.end for fate in fates.fates_of(files).ranks] if later else []
    command = job or fates.end_of_command(files)
    ends += [command] if command or not (later and later[0].is_rank) else []
    if any(end and end.has_failed for end in ends):
        return FAILED
    return SUCCEEDED if command or (ends and all(ends)) else UNKNOWN


def _fields(files: Sequence[RecordFile], report: Report, ended: str) -> dict[str, Any]:
    return {
        "id": report.run,
        "started_us": int((report.started or 0) * 1e6),
        "uid": report.uid,
        "jobs": list(report.jobs),
        "program": _program(files),
        "ended": ended,
        "blind": report.blindness,
        "findings": [
            {
                "problem": finding.problem,
                "severity": finding.severity,
                "title": finding.title,
                "where": finding.where and finding.where._asdict(),
                "accepted": finding.accepted,
                "count": finding.total,
            }
            for finding in report.findings
        ],
    }


def extent_of(stored: StoredRun) -> list[int]:
    """Records only grow. Take this before the reading, so that any later one outdates it."""
    sizes = [status.st_size for name, status in stored.statuses() if name.extension != "lines"]
    return [len(sizes), sum(sizes)]


def _owner(stored: StoredRun) -> int | None:
    return next((status.st_uid for _, status in stored.statuses()), None)


def _save(stored: StoredRun, extent: list[int], runs: list[dict[str, Any]]) -> None:
    """Root may be writing in a user's directory, so this follows no link and overwrites no file."""
    name = os.path.basename(stored.summary_path)
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        directory = os.open(stored.directory, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, directory)
        record = os.stat(stored.names[0].text, dir_fd=directory, follow_symlinks=False)
        if os.geteuid() not in (0, record.st_uid):
            return
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=directory)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        file = stack.enter_context(open(os.open(name, flags, 0o600, dir_fd=directory), "wb"))
        if os.geteuid() != record.st_uid:
            os.fchown(file.fileno(), record.st_uid, record.st_gid)
        file.write(json.dumps({"format": FORMAT, "extent": extent, "runs": runs}).encode())


def save_at_end(
    stored: StoredRun,
    extent: list[int],
    files: Sequence[RecordFile],
    report: Report,
    has_failed: bool,
) -> None:
    """For `forkguard run`, which has the report at hand."""
    if report.started:
        ended = report.ending.kind if report.ending else FAILED if has_failed else SUCCEEDED
        _save(stored, extent, [_fields(files, report, ended)])


def _load(stored: StoredRun, extent: list[int]) -> list[Summary] | None:
    with contextlib.suppress(ValueError, RecursionError):
        document = json.loads(read(stored.summary_path, _LARGEST_FILE))
        is_current = (
            required(document, "format", int) == FORMAT and document.get("extent") == extent
        )
        if is_current and not reader.is_untrusted(stored.summary_path):
            return [
                Summary(fields, stored.directory) for fields in required(document, "runs", list)
            ]
    return None


def _from_records(stored: StoredRun, extent: list[int]) -> list[Summary]:
    files, runs = reader.read_named(stored.directory, stored.names), []
    for run in dict.fromkeys(header.run for header in headers_of(files)):
        own = merge.of_runs(files, [run])
        report = merge.merge(stored.directory, own, every_run=True)
        runs.append(_fields(own, report, _ended(own, report)))
    is_whole = not any(file.obstacle for file in files)
    if runs and is_whole and all(fields["ended"] != RUNNING for fields in runs):
        _save(stored, extent, runs)
    return [Summary(fields, stored.directory) for fields in runs]


def summaries(stored: StoredRun) -> list[Summary]:
    """There are several only for the files of release 0.1.0, whose names have no run."""
    extent = extent_of(stored)
    found = (_load(stored, extent) or _from_records(stored, extent)) if stored.names else []
    owner = _owner(stored)
    for summary in found:  # A user can write any uid, but cannot give a file away.
        summary.uid = owner if summary.uid is None or owner != os.geteuid() else summary.uid
    return found
