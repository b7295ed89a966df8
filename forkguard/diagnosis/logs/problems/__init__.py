"""One module for each problem, named after its id, whose PROBLEM is a LogProblem.

To add a problem, write its module and give it a row in catalogue/from_logs.py.
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec

from forkguard.catalogue import PROBLEMS
from forkguard.diagnosis.logs.candidates import LogProblem


def _load(problem: str) -> LogProblem:
    """A problem that only forkguard's own message shows needs no module."""
    name = f"{__name__}.{problem.replace('-', '_')}"
    return import_module(name).PROBLEM if find_spec(name) else LogProblem()


LOG_PROBLEMS = {problem: _load(problem) for problem in PROBLEMS}
