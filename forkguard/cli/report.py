"""forkguard report"""

from __future__ import annotations

import os
import sys

from forkguard import runs, settings
from forkguard.cli.common import Parser, write
from forkguard.diagnosis import merge, records
from forkguard.errors import InputError
from forkguard.render import as_json, as_text

_EXAMPLES = """\
  forkguard report                               the last run
  forkguard report -v                            with every fork, and the stacks
  forkguard report records/ --format json        for a program to read
"""


def _parser() -> Parser:
    parser = Parser("report", "Merge a run's records, finished or not, into one report.", _EXAMPLES)
    parser.add_argument(
        "directory", metavar="DIR", nargs="?", help="the records (default: the last run's)"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_argument(
        "--fail-on",
        metavar="LEVEL",
        help="exit 1 on such a finding: error (the default), warning or never",
    )
    parser.add_argument("--all", action="store_true", help="merge every run in DIR, not the last")
    parser.add_switch("-v", "--verbose", help="list the safe forks too, and show stacks")
    return parser


def last_run() -> str:
    for directory in runs.default_runs():
        return directory
    raise InputError(f"no run is recorded in {runs.default_root()}: name the directory of one")


def read_records(directory: str) -> list[records.RecordFile]:
    files = records.read_directory(directory)
    if not files:
        raise InputError(f"there are no records in {directory!r}: no guarded process wrote there")
    if not any(file.header or file.events or file.has_lost_danger for file in files):
        cause = files[0].obstacle or "it holds no record of forkguard's"
        raise InputError(f"cannot read {os.path.join(directory, files[0].name)!r}: {cause}")
    return files


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    chosen = settings.resolve(
        {"fail_on": options.fail_on, "verbose": options.verbose}, as_flags=True
    )
    directory = options.directory if options.directory is not None else chosen.out or last_run()
    files = read_records(directory)
    # After `forkguard env`, other jobs may have written to the same directory.
    is_own_run = options.directory is None and chosen.out is not None and not options.all
    run = runs.inherited_id() if is_own_run else None
    report = merge.merge(os.path.abspath(directory), files, run=run, every_run=options.all)

    is_json = options.format == "json"
    write(
        sys.stdout,
        as_json.render(report) if is_json else as_text.render(report, verbose=chosen.verbose),
    )
    return int(report.reaches(chosen.fail_on or "error"))
