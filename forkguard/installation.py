"""Where forkguard can run, and where its shim is."""

from __future__ import annotations

import os
import sys

SHIM_NAME = "libforkguard.so"


def unsupported_system() -> str | None:
    """Return a description of this system, if forkguard does not support it."""
    if not sys.platform.startswith("linux"):
        return sys.platform
    machine = os.uname().machine
    if machine not in ("x86_64", "aarch64"):
        return f"Linux on {machine}"
    if sys.maxsize < 2**32:
        return "a 32-bit Python"
    try:
        os.confstr("CS_GNU_LIBC_VERSION")
    except (OSError, ValueError):
        return "Linux without glibc"
    return None


def package_directory() -> str | None:
    """Return the directory of a copy of this package that has its shim."""
    # In a checkout, the source tree hides the installed copy from `python -c` and `python -m`.
    candidates = [os.path.dirname(__file__)]
    candidates += [os.path.join(entry, "forkguard") for entry in sys.path if isinstance(entry, str)]
    for directory in candidates:
        if os.path.isfile(os.path.join(directory, SHIM_NAME)):
            return os.path.abspath(directory)
    return None


def obstacle() -> str | None:
    """Return why forkguard cannot guard anything here, if so."""
    system = unsupported_system()
    if system:
        return f"it needs Linux with glibc on x86-64 or aarch64, and this is {system}"
    if package_directory() is None:
        return f"{SHIM_NAME} is not built; run `pip install .` in forkguard's source"
    return None
