"""Runs the named suites, or all, and prints one Markdown table for each."""

from __future__ import annotations

import pkgutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Bench

SUITES = [
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if module.name not in ("__main__", "harness")
]

for name in sys.argv[1:] or SUITES:
    if name not in SUITES:
        sys.exit(f"no suite is called {name!r}: choose from {', '.join(SUITES)}")
    print(f"\n{name}\n\n| measure | median | quartiles | baseline |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for row in import_module(f"benchmarks.{name}").rows(Bench(Path(directory))):
            print(f"| {' | '.join(row)} |", flush=True)
