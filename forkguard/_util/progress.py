"""The progress of a long read. Readers report it here, and the command may show it."""

from __future__ import annotations

from typing import Callable

# Each is called with the name of what is being read, the amount done, and the total if known.
listeners: list[Callable[[str, int, int | None], None]] = []


def tell(name: str, done: int, total: int | None) -> None:
    for listener in listeners:
        listener(name, done, total)
