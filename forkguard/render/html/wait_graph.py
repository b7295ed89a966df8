"""Lays out a stall's wait graph: the ranks to blame on the right, and their waiters to the left."""

from __future__ import annotations

import os
from typing import NamedTuple, Sequence

from forkguard._util.text import ranks_phrase
from forkguard.diagnosis.stalls.model import WaitNode

_WIDTH, _HEIGHT = 200, 64
_COLUMN_GAP, _ROW_GAP, _MARGIN = 56, 16, 2
_LONGEST_LINE = 26


class Box(NamedTuple):
    x: int
    y: int
    lines: tuple[str, ...]
    is_blamed: bool


class Drawing(NamedTuple):
    width: int
    height: int
    boxes: list[Box]
    arrows: list[str]  # SVG paths
    box_width: int = _WIDTH
    box_height: int = _HEIGHT


def _distances(nodes: Sequence[WaitNode]) -> list[int]:
    """Return how many waits lie between each node and one that is to blame."""
    distances = {at: 0 for at, node in enumerate(nodes) if node.is_blamed}
    for distance in range(len(nodes)):
        for at, node in enumerate(nodes):
            if any(distances.get(target) == distance for target in node.awaited):
                distances.setdefault(at, distance + 1)
    return [distances.get(at, int(bool(distances))) for at in range(len(nodes))]


def _lines(node: WaitNode) -> tuple[str, ...]:
    place = f"{os.path.basename(node.where.file)}:{node.where.line}" if node.where else ""
    lines = ranks_phrase(node.ranks), node.doing, place
    return tuple(
        f"{line[: _LONGEST_LINE - 3]}..." if line[_LONGEST_LINE:] else line for line in lines
    )


def _arrow(start: Box, end: Box) -> str:
    middle = _HEIGHT // 2
    if start.x < end.x:
        x, to_x, y, to_y = start.x + _WIDTH, end.x, start.y + middle - 8, end.y + middle - 8
        return f"M{x} {y}C{x + 28} {y} {to_x - 28} {to_y} {to_x} {to_y}"
    if start.x > end.x:
        x, to_x, y, to_y = start.x, end.x + _WIDTH, start.y + middle + 8, end.y + middle + 8
        return f"M{x} {y}C{x - 28} {y} {to_x + 28} {to_y} {to_x} {to_y}"
    # Within a column, an arrow leaves from low on the right side and arrives high on it.
    x, y, to_y = start.x + _WIDTH, start.y + middle + 14, end.y + middle - 14
    bulge = x + min(_COLUMN_GAP, 30 + abs(y - to_y) // 6)
    return f"M{x} {y}C{bulge} {y} {bulge} {to_y} {x} {to_y}"


def drawn(nodes: Sequence[WaitNode]) -> Drawing:
    distances = _distances(nodes)
    boxes = [
        Box(
            _MARGIN + (max(distances) - distance) * (_WIDTH + _COLUMN_GAP),
            _MARGIN + distances[:at].count(distance) * (_HEIGHT + _ROW_GAP),
            _lines(node),
            node.is_blamed,
        )
        for at, (node, distance) in enumerate(zip(nodes, distances))
    ]
    arrows = [_arrow(box, boxes[to]) for node, box in zip(nodes, boxes) for to in node.awaited]
    width, height = max(box.x for box in boxes) + _WIDTH, max(box.y for box in boxes) + _HEIGHT
    return Drawing(width + _COLUMN_GAP, height + _MARGIN, boxes, arrows)
