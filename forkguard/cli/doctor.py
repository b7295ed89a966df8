"""forkguard doctor"""

from __future__ import annotations

import argparse
import shlex
import signal
import sys
import time

from forkguard import installation
from forkguard.cli.common import Parser, say, write
from forkguard.config import profiles, settings
from forkguard.diagnosis.model import reaches
from forkguard.errors import ForkguardError

_EXAMPLES = """\
  forkguard doctor                               this host, with the job's variables set
  forkguard doctor --python env/bin/python       with the libraries of that environment
  mpirun -n 16 forkguard doctor                  every host of the job, identical ones merged
  forkguard doctor --save cluster.json           a profile for --assume
"""
_LONGEST_TIMEOUT = 600
_SECONDS_FOR_OTHERS_TO_PRINT = 2


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= _LONGEST_TIMEOUT:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number above 0 and at most {_LONGEST_TIMEOUT}"
    )


def make_parser() -> Parser:
    purpose = "Say before the job starts what a fork would do on this host, and what to set."
    parser = Parser("doctor", purpose, _EXAMPLES)
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_argument(
        "--save", metavar="FILE", help="write a profile of these hosts, for --assume in CI"
    )
    parser.add_argument(
        "--python", metavar="PATH", help="the job's Python (default: the first on PATH)"
    )
    parser.add_fail_on()
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        default=20.0,
        help="how long a library may take to start and fork (default: 20)",
    )
    return parser


def main(arguments: list[str]) -> int:
    options = make_parser().parse_args(arguments)
    config = settings.resolve({"fail_on": options.fail_on}, as_flags=True)
    obstacle = installation.obstacle()
    if obstacle:
        raise ForkguardError(f"doctor cannot work here: {obstacle}")

    # Imported late: these modules need Linux, and `doctor --help` must work anywhere.
    from forkguard.diagnosis.host import check, gather, interpreter, merge, profile
    from forkguard.render import doctor_json, doctor_text

    python = None if options.python is None else interpreter.locate(options.python)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, wait() gets no exit status.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))  # Runs the cleanup.

    gathered = gather.gather(
        lambda: check.check_host(python, options.timeout), python, options.timeout
    )
    if not gathered.results:
        return 0  # Another rank prints. If this one failed, the launcher might kill that one first.
    report = merge.merge(gathered)
    write(sys.stdout, (doctor_json if options.format == "json" else doctor_text).render(report))
    if options.save is not None:
        profiles.save(options.save, profile.from_report(report))
        say(f"saved the profile. In CI: forkguard run --assume {shlex.quote(options.save)} ...")
    has_failed = reaches((finding for finding, _ in report.findings), config.fail_on or "error")
    if has_failed and report.missing_ranks:
        # The missing ranks print a report of their own, and the launcher kills them when we exit 1.
        time.sleep(_SECONDS_FOR_OTHERS_TO_PRINT)
    return int(has_failed)
