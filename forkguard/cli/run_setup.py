"""What `run` and `env` share: the flags for the settings, and the start of a run."""

from __future__ import annotations

import os
from typing import Callable

from forkguard import installation
from forkguard.cli.common import Parser, say
from forkguard.config import profiles, settings
from forkguard.errors import SettingError
from forkguard.records import runs


def add_acceptance_options(parser: Parser) -> None:
    parser.add_argument("--baseline", metavar="FILE", help="accept the findings in this file")
    parser.add_argument(
        "--allow",
        metavar="RULE",
        action="append",
        help="accept the findings in MODULE, or in MODULE:FUNCTION; may be repeated",
    )


def add_setting_options(parser: Parser) -> None:
    parser.add_argument(
        "--mode",
        metavar="MODE",
        help="at a dangerous fork: log it (the default), raise an error, abort, spawn the child "
        "if the call is fork + exec, or fix it in the least intrusive way",
    )
    parser.add_argument(
        "--workers",
        metavar="SOURCE",
        help="where multiprocessing's workers come from: fork (the default), or a server that "
        "starts before the fabric",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="where the records go (default: your state directory); %%u is the user, %%j the job",
    )
    parser.add_argument(
        "--keep-days",
        metavar="DAYS",
        help="delete your runs there after this long; those with a finding after 3 times as long",
    )
    parser.add_argument(
        "--keep-size",
        metavar="SIZE",
        help="delete your oldest runs there above this size, such as 2G; those with a finding last",
    )
    parser.add_argument(
        "--on-finding",
        metavar="COMMAND",
        help="run this shell command for each new finding, which it gets as JSON on its input",
    )
    parser.add_argument(
        "--fail-on",
        metavar="LEVEL",
        help="exit 1 if the job passes with such a finding: error, warning or never (the default)",
    )
    parser.add_argument(
        "--stall-after",
        metavar="SECONDS",
        help="when a rank has waited this long for others, report which ones and where they are",
    )
    parser.add_switch("--kill-on-stall", help="after that report, end the job and exit 124")
    parser.add_switch(
        "--watch", help="let `forkguard stacks` work from any host; --stall-after implies it"
    )
    parser.add_argument(
        "--assume",
        metavar="PROFILE",
        help=f"judge forks as a cluster would: {', '.join(profiles.SHIPPED)}, or a file from "
        "`forkguard doctor --save`",
    )
    add_acceptance_options(parser)
    parser.add_switch("-v", "--verbose", help="list the safe forks too")
    parser.add_switch("-q", "--quiet", help="leave out the summary")


def _read_baseline(path: str) -> object:
    from forkguard.diagnosis import baseline

    return baseline.read(path)


FILE_CHECKS: dict[str, Callable[[str], object]] = {
    "assume": profiles.load,
    "baseline": _read_baseline,
}


def begin_run(
    resolved: settings.Settings, is_rank: bool, *, run_id: str | None = None, may_move: bool = False
) -> runs.Run:
    """With `may_move`, records that `out` cannot hold go to the state directory."""
    reason = installation.obstacle()
    if reason:
        raise SettingError(f"cannot guard anything here: {reason}")

    # Report a bad profile or baseline before the job runs, not after.
    if resolved.assume:
        profiles.load(resolved.assume)
    if resolved.baseline and not is_rank:
        _read_baseline(resolved.baseline)

    # Inside another guarded job, join its run, unless the records go to another directory.
    shares_records = resolved.out is not None and resolved.out == os.environ.get("FORKGUARD_OUT")
    joins = (is_rank or shares_records) and not runs.is_in_login_session()
    inherited = runs.inherited_id() if joins else None
    run, warning = runs.place(
        run_id or inherited, resolved.out, resolved.out_pattern, or_unwritable=may_move
    )
    if warning:
        say(warning)
    error = runs.begin(run, resolved)
    if error:
        say(f"cannot keep records in {run.directory}: {error}. The job is still guarded.")
    return run
