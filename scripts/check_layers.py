"""Checks that the shim's C files use only their own layer and the layers below it.

Usage: check_layers.py CSRC_DIRECTORY
"""

from __future__ import annotations

import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Iterator

# Each folder of csrc/, with the layers directly below it.
LAYERS = {
    "base": [],
    "loader": ["base"],
    "stacks": ["loader"],
    "output": ["stacks"],
    "threads": ["output"],
    "verdict": ["threads"],
    "cures": ["verdict"],
    "endings": ["output"],
    "stalls": ["threads", "endings"],
    "adapters": ["cures", "stalls"],
    "hooks": ["adapters"],
    "command": [],  # a program of its own
}


def may_use(user: Path, used: Path) -> bool:
    def reaches(layer: str) -> bool:
        return layer == used.parts[0] or any(map(reaches, LAYERS[layer]))

    return reaches(user.parts[0])


def include_violations(root: Path, generated: Path, file: Path) -> Iterator[str]:
    for name in re.findall(r'(?m)^\s*#\s*include\s*"(.*?)"', (root / file).read_text()):
        if (root / name).is_file() and name == os.path.normpath(name):
            if not may_use(file, Path(name)):
                yield f"{file} includes {name}, which is outside its layers"
        elif name not in os.listdir(generated):
            yield f"{file} includes {name} without its folder"


def symbol_violations(root: Path, generated: Path, sources: list[Path]) -> Iterator[str]:
    """Catch what includes cannot show: a local `extern`, or a libc function that the shim wraps."""
    definitions, uses = {}, []
    flags = ["-std=gnu11", "-D_GNU_SOURCE", f"-iquote{root}", f"-iquote{generated}"]
    with tempfile.NamedTemporaryFile(suffix=".o") as built:
        for file in sources:
            subprocess.run(["cc", *flags, "-c", root / file, "-o", built.name], check=True)
            listing = subprocess.check_output(["nm", "--extern-only", built.name], text=True)
            for kind, symbol in re.findall(r"(?m) (\w) ([^@\s]+)\S*$", listing):
                if kind in "Uw":
                    uses.append((file, symbol))
                else:
                    definitions[symbol] = file
    for file, symbol in uses:
        if symbol in definitions and not may_use(file, definitions[symbol]):
            yield f"{file} uses {symbol} from {definitions[symbol]}, which is outside its layers"


def violations(root: Path, generated: Path) -> list[str]:
    sys.path.insert(0, str(root.resolve().parent))  # The generators import the checkout's package.
    for generator in root.glob("*_to_c.py"):
        runpy.run_path(str(generator))["write"](generated)
    files = sorted(path.relative_to(root) for path in root.rglob("*.[ch]"))
    if unplaced := [file for file in files if file.parts[0] not in LAYERS]:
        return [f"{file} is in no layer: see LAYERS in {Path(__file__).name}" for file in unplaced]
    sources = [file for file in files if file.suffix == ".c" and file.parts[0] != "command"]
    return [
        *(line for file in files for line in include_violations(root, generated, file)),
        *symbol_violations(root, generated, sources),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        sys.exit("\n".join(violations(Path(sys.argv[1]), Path(directory))) or 0)
