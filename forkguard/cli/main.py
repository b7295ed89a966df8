"""Picks the command, and turns errors into one line and an exit status."""

from __future__ import annotations

import gc
import os
import sys
from importlib import import_module
from typing import Sequence

import forkguard
from forkguard.cli.common import say, write
from forkguard.config.documents import nearest
from forkguard.errors import CommandError, ForkguardError

BAD_USAGE = 2
INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 100_000

# Only the chosen command's module is imported: `run` starts once in every rank.
COMMANDS = {
    "run": "guard a command and everything that it starts",
    "report": "merge a run's records into one report",
    "runs": "list the recorded runs, and sum up their findings",
    "stacks": "show where every process of a running job is",
    "doctor": "say before the job what a fork would do on this host",
    "explain": "diagnose the log of a job that has already run",
    "env": "print the lines that guard every later command of a shell or job",
    "bundle": "write a folder that guards jobs in a container",
    "completion": "print the script that lets a shell complete these commands",
}


def _help() -> str:
    commands = "".join(f"  {name:<12}{purpose}\n" for name, purpose in COMMANDS.items())
    return (
        f"usage: forkguard [--version] COMMAND ...\n\n{forkguard.__doc__}\n\n"
        f"commands:\n{commands}\n"
        "examples:\n  forkguard run mpirun -n 2 python train.py\n  forkguard report -v\n\n"
        "forkguard COMMAND --help describes a command.\n"
    )


def _dispatch(arguments: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words:
        say(f"no command given: choose from {', '.join(COMMANDS)} (see forkguard --help)")
        return BAD_USAGE
    if words[0] in ("-h", "--help", "--version"):
        version = f"forkguard {forkguard.__version__}\n"
        write(sys.stdout, version if words[0] == "--version" else _help())
        return 0
    if words[0] not in COMMANDS:
        say(f"the command {words[0]!r} is unknown: {nearest(words[0], COMMANDS)}")
        return BAD_USAGE

    command = import_module(f"forkguard.cli.{words[0]}")
    try:
        return int(command.main(words[1:]))
    except CommandError as error:
        say(str(error))
        return error.status
    except (ForkguardError, OSError) as error:
        say(str(error))
        return int(getattr(command, "FAILURE_STATUS", BAD_USAGE))
    except MemoryError:
        say("there is not enough memory to read this input")
        return int(getattr(command, "FAILURE_STATUS", BAD_USAGE))
    except KeyboardInterrupt:
        return INTERRUPTED


def _has_leak_checker() -> bool:
    return any(name in os.environ.get("LD_PRELOAD", "") for name in ("asan", "lsan"))


def main(arguments: Sequence[str] | None = None) -> int:
    # Garbage collection during imports and at exit would take a sixth of `forkguard run`'s time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        status = _dispatch(arguments)
    finally:
        gc.freeze()
    if arguments is None and _has_leak_checker():
        os._exit(status)  # LeakSanitizer would report Python's leaks, and change the exit status.
    return status
