"""forkguard explain"""

from __future__ import annotations

import sys

from forkguard.cli import terminal
from forkguard.cli.common import Parser, say, write
from forkguard.config import settings
from forkguard.diagnosis.logs.explanation import explain
from forkguard.diagnosis.model import reaches
from forkguard.render import explanation_json, explanation_text, outcome

_UNREADABLE_INPUT = 2

_EXAMPLES = """\
  forkguard explain slurm-7718.out               what ended the job, and what to do
  forkguard explain logs/                        a directory with a file for each rank
  forkguard explain job.log --format markdown    a bug report to paste
  kubectl logs launcher | forkguard explain -    from a pipe
"""


def make_parser() -> Parser:
    parser = Parser("explain", "Diagnose the logs of one job that has already run.", _EXAMPLES)
    parser.add_argument(
        "logs", metavar="LOG", nargs="+", help="a file (compressed or not), a directory, or -"
    )
    parser.add_argument(
        "--format", choices=("text", "json", "html", *outcome.FORMATS), default="text"
    )
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="show a stall's stacks in full"
    )
    parser.add_argument(
        "--fail-on",
        metavar="LEVEL",
        help="exit 1 on such a finding: error (the default), warning or never",
    )
    return parser


def main(arguments: list[str]) -> int:
    parser = make_parser()
    # Intermixed parsing lets an option stand between two logs, but mistakes what follows "--".
    parse = parser.parse_args if "--" in arguments else parser.parse_intermixed_args
    options = parse(arguments)
    chosen = settings.resolve({"fail_on": options.fail_on}, as_flags=True)
    with terminal.showing_progress():
        explanation = explain(options.logs)
    for name, cause in explanation.unread:
        say(f"cannot read {name!r}: {cause}")
    level = chosen.fail_on or "error"
    if options.format in outcome.FORMATS:
        judged = explanation_text.outcome_of(explanation, level, verbose=options.verbose)
        write(sys.stdout, outcome.render(judged, options.format))
    elif options.format == "json":
        write(sys.stdout, explanation_json.render(explanation))
    elif options.format == "html":
        from forkguard.render import as_html

        write(sys.stdout, as_html.render_explanation(explanation))
    else:
        write(sys.stdout, explanation_text.render(explanation, verbose=options.verbose))
    if explanation.unread:
        return _UNREADABLE_INPUT
    findings = (found.finding for found in explanation.findings)
    return int(reaches(findings, level))
