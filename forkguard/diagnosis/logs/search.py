"""Tells which of many phrases a buffer holds, in one pass where Hyperscan is installed."""

from __future__ import annotations

import functools
import re
from importlib import import_module
from typing import Any

# Below this, searching phrase by phrase is quicker than compiling a database.
_WORTH_COMPILING = 1 << 19


@functools.lru_cache(maxsize=None)
def _database(phrases: tuple[bytes, ...]) -> Any:
    try:
        hyperscan = import_module("hyperscan")
    except ImportError:
        return None
    try:
        database = hyperscan.Database()
        database.compile(
            expressions=[re.escape(phrase) for phrase in phrases],
            ids=list(range(len(phrases))),
            # One call back for each phrase, however often a log repeats it.
            flags=[hyperscan.HS_FLAG_SINGLEMATCH] * len(phrases),
        )
    except hyperscan.error:  # The processor lacks an instruction that it needs.
        return None
    return database


def present(phrases: tuple[bytes, ...], buffer: bytes) -> list[bytes]:
    database = _database(phrases) if len(buffer) >= _WORTH_COMPILING else None
    if database is None:
        return [phrase for phrase in phrases if phrase in buffer]
    found: list[bytes] = []
    database.scan(buffer, match_event_handler=lambda index, *_: found.append(phrases[index]))
    return found
