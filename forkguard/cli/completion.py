"""forkguard completion"""

from __future__ import annotations

import argparse
import sys
from importlib import import_module

import shtab

from forkguard.cli.common import Parser, write
from forkguard.cli.main import COMMANDS
from forkguard.config import profiles, values

_EXAMPLES = """\
  eval "$(forkguard completion bash)"            in ~/.bashrc
  forkguard completion zsh > ~/.zfunc/_forkguard with ~/.zfunc in $fpath
  forkguard completion fish | source             in config.fish
"""

# These options have no argparse choices: values.py checks them, to suggest the nearest value.
_CHOICES = {
    "mode": values.MODES,
    "workers": values.WORKER_SOURCES,
    "fail_on": values.FAIL_LEVELS,
    "assume": tuple(profiles.SHIPPED),
}


def make_parser() -> Parser:
    parser = Parser(
        "completion", "Print the script that lets a shell complete forkguard.", _EXAMPLES
    )
    parser.add_argument("shell", choices=("bash", "zsh", "fish", "tcsh"))
    return parser


def main(arguments: list[str]) -> int:
    shell = make_parser().parse_args(arguments).shell
    parser = argparse.ArgumentParser(prog="forkguard")
    parser.add_argument("--version", action="store_true", help="show the version")
    commands = parser.add_subparsers()
    paths = {"DIR": shtab.DIRECTORY, **dict.fromkeys(("FILE", "LOG", "PATH"), shtab.FILE)}
    for name, purpose in COMMANDS.items():
        command = import_module(f"forkguard.cli.{name}").make_parser()
        for action in command._actions:
            action.choices = action.choices or _CHOICES.get(action.dest)
            if action.metavar in paths:
                action.complete = paths[action.metavar]
        commands.add_parser(name, help=purpose, parents=[command], add_help=False)
    write(sys.stdout, shtab.complete(parser, shell))
    return 0
