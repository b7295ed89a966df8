"""Formats native frames, and demangles C++ names."""

from __future__ import annotations

import functools
import os

from forkguard.records.sites import NativeFrame

_LONGEST_NAME = 100
_LONGEST_SYMBOL = 127  # The shim's limit. Demangling time can be exponential in the length.


@functools.lru_cache(maxsize=None)
def _demangled(symbol: str) -> str:
    """Demangle with libstdc++, if this host has it, and drop the argument list."""
    import ctypes

    try:
        demangle = getattr(ctypes.CDLL("libstdc++.so.6"), "__cxa_demangle")
    except OSError:
        return symbol
    demangle.restype = ctypes.c_char_p
    name: bytes | None = demangle(symbol.encode("ascii", "replace"), None, None, None)
    text = name.decode("ascii", "replace") if name else symbol
    return text.replace("(anonymous namespace)::", "").partition("(")[0][:_LONGEST_NAME]


def function_of(frame: NativeFrame) -> str | None:
    symbol = frame.symbol
    is_mangled = symbol and symbol.startswith("_Z") and len(symbol) <= _LONGEST_SYMBOL
    return _demangled(symbol) if is_mangled else symbol


def describe(frame: NativeFrame) -> str:
    place, function = f"{os.path.basename(frame.library)}+{frame.offset:#x}", function_of(frame)
    return f"{place} in {function}" if function else place
