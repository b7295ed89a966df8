"""The versions of Python that the shim knows, read from its own table."""

import re
import sys
from pathlib import Path

import pytest

_TABLE = Path(__file__).resolve().parents[2] / "csrc/stacks/python/versions.c"
_ROWS = [
    (int(minor), f"3.{minor}{'t' * (free_threaded == 'true')}", "headers only" in rest)
    for minor, free_threaded, rest in re.findall(
        r"\{ ?(\d+), (true|false),(.*)", _TABLE.read_text()
    )
]

PYTHON_VERSIONS = [name for minor, name, is_absent in _ROWS if minor >= 8 and not is_absent]
OLD_PYTHON_VERSIONS = [name for minor, name, _ in _ROWS if minor < 8]  # They get only the shim.
HEADERS_ONLY_VERSIONS = [name for _, name, is_absent in _ROWS if is_absent]


def each_python(versions):
    """Parametrize `version`. Only the Python that runs the tests needs no marker."""
    running = "{}.{}".format(*sys.version_info)
    cases = [v if v == running else pytest.param(v, marks=pytest.mark.pythons) for v in versions]
    return pytest.mark.parametrize("version", cases)
