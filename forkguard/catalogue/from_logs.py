"""Problems, and lines of the other problems, that only a log shows."""

from __future__ import annotations

from forkguard.catalogue.terms import Line, Problem

PROBLEMS: dict[str, Problem] = {}

# Lines that go before a shim problem's own, under conditions that the shim does not know.
EXTRA_LINES: dict[str, tuple[Line, ...]] = {}
