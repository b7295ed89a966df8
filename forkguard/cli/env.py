"""forkguard env"""

from __future__ import annotations

import io
import os
import sys

from forkguard.cli import run_setup
from forkguard.cli.common import Parser, write
from forkguard.config import settings
from forkguard.launch import environment as environments
from forkguard.records import runs
from forkguard.render import exports

_SLURM_JOB_VARIABLE = "FORKGUARD_SLURM_JOB"

_EXAMPLES = """\
  eval "$(forkguard env)"                        in a shell or a batch script
  eval "$(forkguard env --mode raise)"           with any setting of forkguard run
  forkguard env --format github >> "$GITHUB_ENV" for the later steps of a workflow
  forkguard env --format slurm                   in a TaskProlog
"""


def make_parser() -> Parser:
    parser = Parser(
        "env",
        "Print the lines that guard every later command, into one run for `forkguard report`.",
        _EXAMPLES,
    )
    parser.add_argument(
        "--format", choices=exports.FORMATS, default="shell", help="output syntax (default: shell)"
    )
    run_setup.add_setting_options(parser)
    return parser


def _drop_inherited_run(job: str) -> None:
    """A job that another job submitted inherits that job's variables, but needs its own run."""
    if os.environ.get(_SLURM_JOB_VARIABLE, job) != job:
        inherited = os.environ.pop("FORKGUARD_RUN", "")
        if os.environ.get("FORKGUARD_OUT") == runs.locate(inherited, None).directory:
            del os.environ["FORKGUARD_OUT"]


def main(arguments: list[str]) -> int:
    flags = vars(make_parser().parse_args(arguments))
    format_name = flags.pop("format")
    is_prolog = format_name == "slurm"
    # Under `forkguard run srun`, the prolog must not override that command's settings or its shim.
    if settings.is_disabled() or (is_prolog and settings.is_under_run()):
        return 0
    job = f"{os.environ.get('SLURM_JOB_ID', '')}.{os.environ.get('SLURM_RESTART_COUNT', '0')}"
    if is_prolog:
        _drop_inherited_run(job)

    resolved = settings.resolve(flags, as_flags=True)
    run = run_setup.begin_run(resolved, is_rank=False)
    runs.leave_open(run)
    variables = environments.exports(flags, resolved, run)
    if is_prolog:
        variables[_SLURM_JOB_VARIABLE] = job
    lines = exports.render(variables, format_name)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="latin-1")  # Pass a path's bytes unchanged.
    write(sys.stdout, lines.decode("latin-1"))
    return 0
