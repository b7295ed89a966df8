"""forkguard explain"""

from __future__ import annotations

import sys

from forkguard.cli import terminal
from forkguard.cli.common import Parser, say, write
from forkguard.config import settings
from forkguard.errors import ForkguardError
from forkguard.render.formats import FORMATS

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
    parser.add_argument("--format", choices=FORMATS, default="text")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="show a stall's stacks in full"
    )
    parser.add_fail_on()
    return parser


def main(arguments: list[str]) -> int:
    parser = make_parser()
    # Intermixed parsing lets an option stand between two logs, but misreads what follows "--".
    parse = parser.parse_args if "--" in arguments else parser.parse_intermixed_args
    options = parse(arguments)
    chosen = settings.resolve({"fail_on": options.fail_on}, as_flags=True)
    try:  # Imported here, so that --help and completion work without the libraries.
        from forkguard.diagnosis.logs.explanation import explain
        from forkguard.render import explanation_text
    except ModuleNotFoundError as error:
        raise ForkguardError(
            f"explain needs {error.name}, which is not installed: pip install it (without a wheel, "
            "ahocorasick_rs needs Rust), or install forkguard in an older Python"
        ) from error
    with terminal.showing_progress():
        explanation = explain(options.logs)
    for name, cause in explanation.unread:
        say(f"cannot read {name!r}: {cause}")
    level = chosen.fail_on or "error"
    outcome = explanation_text.outcome_of(explanation, level, verbose=options.verbose)
    write(sys.stdout, FORMATS[options.format](outcome))
    return _UNREADABLE_INPUT if explanation.unread else int(outcome.fails)
