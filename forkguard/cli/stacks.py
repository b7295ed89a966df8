"""forkguard stacks"""

from __future__ import annotations

import sys

from forkguard.cli import selection
from forkguard.cli.common import Parser, write
from forkguard.diagnosis import merge
from forkguard.diagnosis.stalls import snapshot
from forkguard.errors import InputError
from forkguard.records import runs
from forkguard.render import stall_json, stall_text

_TIMEOUT_SECONDS = 5

_EXAMPLES = """\
  forkguard stacks                               the last run, while it is running
  forkguard stacks records/ -v                   with every thread, and whole stacks
  forkguard run --watch mpirun ...               lets stacks reach ranks on other hosts
"""


def make_parser() -> Parser:
    parser = Parser(
        "stacks", "Show where every process of a running job is, equal stacks merged.", _EXAMPLES
    )
    selection.add_options(parser)
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_switch("-v", "--verbose", help="show every thread, and whole stacks")
    return parser


def main(arguments: list[str]) -> int:
    options = make_parser().parse_args(arguments)
    chosen = selection.settings_for({"verbose": options.verbose})
    directory, files, run_id, _ = selection.read(options, chosen)
    files = merge.of_runs(files, [run_id]) if run_id else merge.of_latest_run(files)
    run = runs.locate(run_id or next((file.run for file in files if file.run), ""), directory)
    taken = snapshot.take(run, files, _TIMEOUT_SECONDS)
    if not taken.stacks:
        cause = f"no running process of the run in {directory!r} could be reached."
        raise InputError(" ".join([cause, *taken.notes]))
    if options.format == "json":
        write(sys.stdout, stall_json.render(taken))
    else:
        write(sys.stdout, stall_text.render(taken, verbose=chosen.verbose))
    return 0
