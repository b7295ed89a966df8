"""forkguard report"""

from __future__ import annotations

import os
import sys

from forkguard._util.text import counted
from forkguard.cli import selection
from forkguard.cli.common import Parser, say, write
from forkguard.cli.run_setup import add_acceptance_options
from forkguard.diagnosis import acceptance, baseline, merge
from forkguard.diagnosis.model import Report
from forkguard.errors import InputError
from forkguard.render import report_text
from forkguard.render.formats import FORMATS

_EXAMPLES = """\
  forkguard report                               the last run; in a batch job, that job's
  forkguard report --job 4711                    a batch job's, wherever its records are
  forkguard report -v                            with every fork, and the stacks
  forkguard report records/ --format json        for a program to read
  forkguard report --format html > report.html   one page, with a timeline and the stacks
  forkguard report --format github               annotations on the offending lines
  forkguard report --write-baseline known.json   then --baseline known.json fails only on new ones
"""


def make_parser() -> Parser:
    parser = Parser("report", "Merge a run's records, finished or not, into one report.", _EXAMPLES)
    selection.add_options(parser)
    parser.add_argument("--format", choices=FORMATS, default="text")
    parser.add_fail_on()
    add_acceptance_options(parser)
    parser.add_argument(
        "--write-baseline", metavar="FILE", help="accept this run's findings from now on"
    )
    parser.add_argument("--all", action="store_true", help="merge every run in DIR, not the last")
    parser.add_switch("-v", "--verbose", help="list the safe forks too, and show stacks")
    return parser


def _write_baseline(path: str, report: Report) -> None:
    if report.blindness:
        raise InputError(f"the baseline was not written. {report.blindness}")
    entries = baseline.write(path, report.findings)
    say(f"wrote {counted(entries, 'finding')} to {path}")


def main(arguments: list[str]) -> int:
    options = make_parser().parse_args(arguments)
    names = ("fail_on", "verbose", "baseline", "allow")
    config = selection.settings_for({name: getattr(options, name) for name in names})
    is_html = options.format == "html"
    directory, files, run, run_count = selection.read(options, config, every_run=options.all)
    every_run = options.all or run_count > 1
    report = merge.merge(directory, files, run=run, every_run=every_run, with_timeline=is_html)
    if run_count > 1:
        note = (
            f"These are the findings of {run_count:,} runs, and the ending of only the last. "
            "`forkguard runs` with the same --job shows how each ended."
        )
        report = report._replace(notes=(*report.notes, note))
    if options.write_baseline is not None:
        config = config._replace(baseline=os.path.abspath(options.write_baseline))
        _write_baseline(options.write_baseline, report)
    report = acceptance.accept(report, config)
    outcome = report_text.outcome_of(report, config.fail_on or "error", verbose=config.verbose)
    write(sys.stdout, FORMATS[options.format](outcome))
    return int(outcome.fails)
