"""forkguard env"""

from __future__ import annotations

import io
import os
import sys
from typing import Mapping

from forkguard.cli import run_setup
from forkguard.cli.common import Parser, say, write
from forkguard.config import settings
from forkguard.errors import SettingError
from forkguard.launch import environment as environments
from forkguard.records import runs
from forkguard.render import exports

_EXAMPLES = """\
  eval "$(forkguard env)"                        in a shell or a batch script
  eval "$(forkguard env --mode raise)"           with any setting of forkguard run
  forkguard env --format github >> "$GITHUB_ENV" for the later steps of a workflow
  forkguard env --format ray                     the runtime_env of a job on a Ray cluster
  forkguard env --format slurm                   in a TaskProlog
  eval "$(forkguard env --per-job)"              in a login shell or a module file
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
    parser.add_argument(
        "--per-job",
        action="store_true",
        help="make each batch job from this shell a run of its own",
    )
    run_setup.add_setting_options(parser)
    return parser


def _drop_inherited_run(job: str) -> None:
    """A job that another job submitted inherits that job's variables, but needs its own run."""
    if os.environ.get(settings.PROLOG_JOB, job) != job:
        inherited = os.environ.pop("FORKGUARD_RUN", "")
        if os.environ.get("FORKGUARD_OUT") == runs.locate(inherited, None).directory:
            del os.environ["FORKGUARD_OUT"]
        elif pattern := os.environ.get(settings.OUT_PATTERN):
            os.environ["FORKGUARD_OUT"] = pattern.replace("$", "$$")


def _resolve_leniently(flags: Mapping[str, object]) -> settings.Settings:
    """For a whole site. One bad setting must not leave every job unguarded."""

    def complain(error: SettingError) -> None:
        say(f"{error}. That is ignored, and the job is still guarded.")

    resolved = settings.resolve(flags, as_flags=True, complain=complain)
    for name, check in run_setup.FILE_CHECKS.items():
        try:
            if getattr(resolved, name):
                check(getattr(resolved, name))
        except SettingError as error:
            complain(error)
            resolved = resolved._replace(**{name: ""})  # type: ignore[arg-type]
    return resolved


def main(arguments: list[str]) -> int:
    flags = vars(make_parser().parse_args(arguments))
    format_name, is_per_job = flags.pop("format"), flags.pop("per_job")
    is_prolog = format_name == "slurm"
    # Under `forkguard run srun`, the prolog must not override that command's settings or its shim.
    if settings.is_disabled() or (is_prolog and settings.is_under_run()):
        return 0
    job = f"{os.environ.get('SLURM_JOB_ID', '')}.{os.environ.get('SLURM_RESTART_COUNT', '0')}"
    if is_prolog:
        _drop_inherited_run(job)

    if is_per_job and not runs.inherited_id():
        os.environ[runs.SESSION] = runs.new_id(None)

    is_for_site = is_prolog or is_per_job
    resolved = _resolve_leniently(flags) if is_for_site else settings.resolve(flags, as_flags=True)
    run_id = runs.inherited_id() if is_per_job else None
    run = run_setup.begin_run(resolved, is_rank=False, run_id=run_id, may_move=is_for_site)
    runs.leave_open(run)
    variables = environments.exports(flags, resolved, run)
    if is_prolog:
        variables[settings.PROLOG_JOB] = job
    if is_per_job and runs.SESSION in os.environ and "FORKGUARD_RUN" not in os.environ:
        del variables["FORKGUARD_RUN"]
        variables[runs.SESSION] = os.environ[runs.SESSION]
    lines = exports.render(variables, format_name)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="latin-1")  # Pass a path's bytes unchanged.
    write(sys.stdout, lines.decode("latin-1"))
    return 0
