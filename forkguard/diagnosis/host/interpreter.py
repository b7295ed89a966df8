"""Asks the job's Python where its libraries are. It may be any release, without forkguard."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
from typing import Mapping, NamedTuple, Sequence

from forkguard._util.files import list_directory
from forkguard.diagnosis.host.model import Interpreter
from forkguard.diagnosis.host.probe_process import run_in_children
from forkguard.errors import InputError

# This must run on Python 2 as well. It drops the current directory from the path before any import.
_QUERY = """\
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
        for match in filter(None, map(_PACKAGE.fullmatch, list_directory(directory))):
            packages.setdefault(match[1], f"{match[1]} {match[2]}")
    interpreter = Interpreter(path, version, tuple(sorted(packages.values())))
    return Installation(interpreter, prefixes, import_path)


def _query(path: str, environment: Mapping[str, str], timeout: float) -> Installation:
    command = [path, "-c", _QUERY]
    (result,) = run_in_children([lambda _: os.execv(path, command)], environment, timeout)
    for answer in _ANSWER.findall(result.output):
        with contextlib.suppress(ValueError, TypeError):
            return _describe(path, *json.loads(answer))
    cause = result.facts.get("error") or f"it {result.describe()}"
    raise InputError(f"--python: {path!r} is not a working Python: {cause}")


def locate(name: str) -> str:
    """Return the program that --python names."""
    path = shutil.which(name)
    if path:
        return os.path.abspath(path)
    if os.path.isdir(name):
        cause = "is a directory: name the program, such as its bin/python"
    elif os.sep not in name:
        cause = "is not on PATH"
    else:
        cause = "is not executable" if os.path.exists(name) else "does not exist"
    raise InputError(f"--python: {name!r} {cause}")


def query(chosen: str | None, environment: Mapping[str, str], timeout: float) -> Installation:
    """Without --python, use the Python that a job script would find on PATH."""
    if chosen:
        return _query(chosen, environment, timeout)
    for path in filter(None, map(shutil.which, ("python", "python3"))):
        with contextlib.suppress(InputError):
            return _query(os.path.abspath(path), environment, timeout)
    own = {name: value for name, value in environment.items() if name != "PYTHONHOME"}
    return _query(sys.executable, own, timeout)
