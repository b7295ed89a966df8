"""How far a long read has come. Readers tell it here; the command decides whether to show it."""

from __future__ import annotations

from typing import Callable

# What is being read, how much of it is done, and how much there is, if that is known.
listeners: list[Callable[[str, int, int | None], None]] = []


def tell(name: str, done: int, total: int | None) -> None:
    for listener in listeners:
        listener(name, done, total)
