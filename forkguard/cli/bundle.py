"""forkguard bundle"""

from __future__ import annotations

import os
import sys

from forkguard import installation
from forkguard.cli.common import Parser, write
from forkguard.errors import SettingError
from forkguard.launch import bundle
from forkguard.render.shell import quoted

_EXAMPLES = """\
  forkguard bundle ~/fg                          write it, or bring it up to date
  ~/fg/bin/forkguard run python train.py         use it, wherever it is moved or mounted
"""

_NEXT_STEPS = """\
Wrote a bundle to {directory}. Mount it anywhere in a container, and put it before the command:

  apptainer exec --bind {directory}:/opt/forkguard IMAGE \\
      /opt/forkguard/bin/forkguard run --out records python train.py
  forkguard report records

The bundle's forkguard-run is short for bin/forkguard run. Its README has more examples.
"""


def make_parser() -> Parser:
    parser = Parser(
        "bundle", "Write a folder that guards a job where forkguard is not installed.", _EXAMPLES
    )
    parser.add_argument(
        "directory", metavar="DIR", help="a new or empty directory, or an earlier bundle"
    )
    return parser


def main(arguments: list[str]) -> int:
    parser = make_parser()
    directory = parser.parse_args(arguments).directory
    if not directory:
        parser.error("DIR is empty")
    reason = installation.obstacle()
    if reason:
        raise SettingError(f"cannot make a bundle here: {reason}")
    directory = os.path.abspath(directory)
    bundle.write(directory)
    write(sys.stdout, _NEXT_STEPS.format(directory=quoted(directory)))
    return 0
