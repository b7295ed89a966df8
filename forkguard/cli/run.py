"""forkguard run"""

from __future__ import annotations

import argparse
import contextlib
from typing import NoReturn

from forkguard._util import ranks
from forkguard.cli import run_setup
from forkguard.cli.common import Parser, say
from forkguard.config import settings
from forkguard.errors import SettingError
from forkguard.launch import adapters
from forkguard.launch import command as commands
from forkguard.launch import environment as environments
from forkguard.records import runs

FAILURE_STATUS = 125  # As in env(1), since 1 and 2 may be the job's own statuses.

_EXAMPLES = """\
  forkguard run python train.py                  one process
  forkguard run mpirun -n 8 python train.py      around a launcher, with a summary at the end
  mpirun -n 8 forkguard run python train.py      inside a launcher, with no extra process
  forkguard run --mode fix python train.py       make the unchanged job finish
  forkguard run --stall-after 300 mpirun ...     name the rank that a hung job waits for
  forkguard run -v make                          list every fork, the safe ones too
"""


def make_parser() -> Parser:
    parser = Parser(
        "run",
        "Guard a command and everything that it starts.",
        _EXAMPLES,
        usage="%(prog)s [OPTIONS] [--] COMMAND...",
    )
    run_setup.add_setting_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _report_if_unguardable(command: commands.Command, run: runs.Run) -> None:
    reason = commands.unguardable_reason(command.path)
    if reason:
        from forkguard.records.runs.writing import make_record, write_records

        say(f"{command.path} {reason}, so it cannot be guarded. It runs without forkguard.")
        record = make_record("unguarded", run=run.id, program=command.path, reason=reason)
        with contextlib.suppress(OSError):  # The user has seen the message.
            write_records(run, [record])


def main(arguments: list[str]) -> NoReturn:
    parser = make_parser()
    options = vars(parser.parse_args(arguments))
    words = options.pop("command")
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        parser.error("no command given")
    if settings.is_disabled():
        commands.execute(commands.find(words), environments.original_environment())

    resolved = settings.resolve(options, as_flags=True)
    is_rank = ranks.is_inside_launcher()
    if is_rank and options["fail_on"] is not None:
        raise SettingError(
            "--fail-on does not work inside a launcher, because run does not wait for the command: "
            "use `forkguard report --fail-on` after the job"
        )
    command = commands.find(words)
    run = run_setup.begin_run(resolved, is_rank)
    _report_if_unguardable(command, run)
    command, environment = adapters.adapt(
        command,
        environments.original_environment(),
        lambda variables: environments.guarded(variables, resolved, run, has_summary=not is_rank),
    )
    if is_rank:
        commands.execute(command, environment)
    from forkguard.cli import supervising

    supervising.run_job(command, environment, resolved, run)
