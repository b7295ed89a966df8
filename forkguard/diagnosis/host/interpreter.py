"""Asks the job's Python, which may be any release with nothing of ours, where its libraries are."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
from typing import Mapping, NamedTuple, Sequence

from forkguard.diagnosis.host.machine import entries
from forkguard.diagnosis.host.model import Interpreter
from forkguard.diagnosis.host.throwaway import Throwaway
from forkguard.errors import InputError

# It runs on Python 2 as well. The first entry of the path is the current directory.
_QUESTION = """\
import sys
if sys.path and not sys.path[0]: del sys.path[0]
import json
prefixes = [sys.prefix, getattr(sys, "base_prefix", sys.prefix)]
sys.stdout.write("\\nforkguard: %s\\n" % json.dumps([sys.version.split()[0], prefixes, sys.path]))
"""
_ANSWER = re.compile(r"^forkguard: (\[.*)$", re.MULTILINE)
_PACKAGE = re.compile(
    r"(mpi4py|horovod|torch|deepspeed|pyverbs|ucx_py|mpich|openmpi|impi_rt)"
    r"-(\d[^-]*)(-py[\d.]+)?\.(dist|egg)-info"
)


class Installation(NamedTuple):
    interpreter: Interpreter
    prefixes: Sequence[str]
    import_path: Sequence[str]


def _describe(
    path: str, version: str, prefixes: Sequence[str], import_path: Sequence[str]
) -> Installation:
    packages: dict[str, str] = {}
    for directory in import_path:
        for match in filter(None, map(_PACKAGE.fullmatch, entries(directory))):
            packages.setdefault(match[1], f"{match[1]} {match[2]}")
    interpreter = Interpreter(path, version, tuple(sorted(packages.values())))
    return Installation(interpreter, prefixes, import_path)


def _ask(path: str, environment: Mapping[str, str], seconds: float) -> Installation:
    process = Throwaway(lambda _: os.execv(path, [path, "-c", _QUESTION]), environment, seconds)
    with contextlib.closing(process):
        ending = process.wait()
    for answer in _ANSWER.findall(ending.output):
        with contextlib.suppress(ValueError, TypeError):
            return _describe(path, *json.loads(answer))
    cause = ending.facts.get("error") or f"it {ending.describe(seconds)}"
    raise InputError(f"--python: {path!r} is no working Python: {cause}")


def locate(name: str) -> str:
    """Return the program that --python names."""
    path = shutil.which(name)
    if path:
        return os.path.abspath(path)
    if os.path.isdir(name):
        cause = "is a directory: name the program, such as its bin/python"
    elif os.path.exists(name):
        cause = "is not executable" if os.sep in name else "is not on PATH"
    else:
        cause = "does not exist" if os.sep in name else "is not on PATH"
    raise InputError(f"--python: {name!r} {cause}")


def survey(chosen: str | None, environment: Mapping[str, str], seconds: float) -> Installation:
    """With none chosen, it is the Python that a job script would get."""
    if chosen:
        return _ask(chosen, environment, seconds)
    for path in filter(None, map(shutil.which, ("python", "python3"))):
        with contextlib.suppress(InputError):
            return _ask(os.path.abspath(path), environment, seconds)
    own = {name: value for name, value in environment.items() if name != "PYTHONHOME"}
    return _ask(sys.executable, own, seconds)
