"""forkguard runs"""

from __future__ import annotations

import contextlib
import math
import re
import sys
import time
from datetime import datetime

from forkguard._util import progress
from forkguard.catalogue import PROBLEMS
from forkguard.cli import selection, terminal
from forkguard.cli.common import Parser, say, write
from forkguard.config.documents import nearest
from forkguard.diagnosis import run_summary
from forkguard.diagnosis.run_summary import Summary
from forkguard.errors import InputError, SettingError
from forkguard.records.runs.listing import StoredRun, is_job
from forkguard.render import runs as render

_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}

_EXAMPLES = """\
  forkguard runs                                 yours; as root, every user's under the site's `out`
  forkguard runs --since 7d --sum                the week's findings, by problem and line
  forkguard runs --problem stall --format json   for a program to read
  forkguard report --job 4711                    then one of them in full
"""


def make_parser() -> Parser:
    parser = Parser("runs", "List the recorded runs, and sum up their findings.", _EXAMPLES)
    parser.add_argument(
        "directories",
        metavar="DIR",
        nargs="*",
        help="look here and up to 3 levels below (default: `out` and your state directory)",
    )
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_argument(
        "--since",
        metavar="TIME",
        help="begun from then on: 12h, 7d, 2026-12-24 or 2026-12-24T18:00",
    )
    parser.add_argument("--until", metavar="TIME", help="begun before then")
    parser.add_argument("--problem", metavar="ID", help="with this finding, or ended by this")
    parser.add_argument("--job", metavar="ID", help="of this batch job")
    parser.add_argument("--user", metavar="NAME", help="of this user")
    parser.add_argument("--sum", action="store_true", help="print only the sums")
    return parser


def _moment(flag: str, text: str | None, default: float) -> float:
    if text is None:
        return default
    if ago := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mhdw])", text, re.A):
        return time.time() - float(ago[1]) * _SECONDS[ago[2]]
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).timestamp()
    raise SettingError(f"{flag}: {text!r:.80} is no time such as 30m, 12h, 7d or 2026-12-24T18:00")


def _check_problem(name: str) -> None:
    from forkguard.diagnosis.endings.kinds import RULES

    known = dict.fromkeys([*PROBLEMS, *(rule.kind for rule in RULES)])
    if name not in known:
        raise SettingError(f"--problem: {name!r:.80} is unknown: {nearest(name, known)}")


def _summarise(stored: list[StoredRun]) -> list[Summary]:
    found = []
    with terminal.showing_progress():
        for done, run in enumerate(stored):
            progress.tell("runs", done, len(stored))
            try:
                found += run_summary.summaries(run)
            except InputError as error:  # It may just have been pruned.
                say(str(error))
    return sorted(found, key=lambda run: run.started)


def main(arguments: list[str]) -> int:
    options = make_parser().parse_args(arguments)
    since, until = _moment("--since", options.since, 0), _moment("--until", options.until, math.inf)
    if options.problem is not None:
        _check_problem(options.problem)
    stored = selection.find(options.directories, selection.settings_for({}), job=options.job)
    recent = [run for run in stored if any(not 0 < name.time < since for name in run.names)]
    runs = [
        run
        for run in _summarise(recent)
        if since <= run.started < until
        and options.user in (None, render.user_of(run), str(run.uid))
    ]
    for run in runs if options.job else ():
        run.jobs.sort(key=lambda job: not is_job(job, options.job))
    if options.problem:
        for run in runs:
            run.findings = [one for one in run.findings if one.problem == options.problem]
        runs = [run for run in runs if run.findings or run.ended == options.problem]
    write(sys.stdout, getattr(render, options.format)(runs, only_sums=options.sum))
    return 0
