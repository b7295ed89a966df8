"""What the pytest plugin costs, switched off and on."""

from __future__ import annotations

import sys
from typing import Iterator

from benchmarks.harness import Bench, Row, ratio

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest"]
MANY = """
    import pytest

    @pytest.mark.parametrize("number", range(1000))
    def test_nothing(number):
        pass
"""


def rows(bench: Bench) -> Iterator[Row]:
    one, many = bench.write("test_one.py", "def test_it(): pass"), bench.write("test_many.py", MANY)

    def compare(name: str, flags: list[str], path: str, pairs: int) -> Row:
        without = bench.timed([*PYTEST, "-p", "no:forkguard", path])
        return ratio(name, bench.timed([*PYTEST, *flags, path]), without, pairs)

    yield compare("one empty test without the flag, to `-p no:forkguard`", [], one, 31)
    yield compare("one empty test with `--forkguard`", ["--forkguard"], one, 9)
    yield compare("1,000 empty tests with `--forkguard`", ["--forkguard"], many, 15)
