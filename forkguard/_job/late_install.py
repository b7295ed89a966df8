"""Finds the line that started the fabric, so that a late install() can say where to move it."""

from __future__ import annotations

import ast
import linecache
import os
import sys
from types import FrameType
from typing import Iterator

from forkguard._job import shim
from forkguard._util.masking.source import elided

_STARTS_AT_IMPORT = ("mpi4py.MPI", "pyverbs.device", "ucp", "ucxx")
_STARTING_CALLS = (
    "hvd.init",
    "MPI.Init",
    "MPI.Init_thread",
    "init_process_group",
    "init_distributed",
)
_LIBRARIES = ("libfabric", "libibverbs", "libmpi")


def _describe(file: str, line: int) -> str:
    source = "".join(elided("".join(linecache.getlines(file))).split("\n")[line - 1 : line]).strip()
    name = os.path.basename(file) if os.path.dirname(file) == os.path.abspath(sys.path[0]) else file
    return f"{name}:{line} ({source})" if source else f"{name}:{line}"


def _loaded_with_or_after_fabric() -> set[str]:
    """sys.modules is in order of completed import, so these include the fabric's importers."""
    names = list(sys.modules)
    positions = [names.index(name) for name in _STARTS_AT_IMPORT if name in sys.modules]
    return set(names[min(positions) :]) if positions else set()


def _starts_fabric(node: ast.AST, source: str, modules: set[str]) -> bool:
    if isinstance(node, ast.Import):
        return any(alias.name in modules for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        names = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        return not names.isdisjoint(modules)
    if isinstance(node, ast.Call):
        callee = ast.get_source_segment(source, node.func) or ""
        arguments = [
            str(argument.value) for argument in node.args if isinstance(argument, ast.Constant)
        ]
        return callee.endswith(_STARTING_CALLS) or any(
            os.path.basename(argument).startswith(_LIBRARIES) for argument in arguments
        )
    return False


def _candidate_lines(frame: FrameType, modules: set[str]) -> Iterator[int]:
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        line = getattr(node, "lineno", sys.maxsize)
        imports_forkguard = isinstance(node, ast.Import) and node.names[0].name == "forkguard"
        if (
            line < frame.f_lineno
            and not imports_forkguard
            and _starts_fabric(node, source, modules)
        ):
            yield line


def _callers() -> list[FrameType]:
    """Return the callers, outermost first, without forkguard's and the standard library's."""
    package, stdlib = os.path.dirname(os.path.dirname(__file__)), os.path.dirname(ast.__file__)
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith((package, "<frozen")) and os.path.dirname(file) != stdlib:
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def line_to_move_above() -> str:
    """Return text such as "train.py:3 (from mpi4py import MPI)"."""
    for library in shim.load().check().fabric["libraries"]:
        if library["where"] and not library["before_install"]:
            return _describe(library["where"]["file"], library["where"]["line"])

    modules = _loaded_with_or_after_fabric()
    for frame in _callers():
        line = min(_candidate_lines(frame, modules), default=None)
        if line:
            return _describe(os.path.abspath(frame.f_code.co_filename), line)
    return "the line that starts MPI or the fabric"
