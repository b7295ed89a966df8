"""Small file operations. Code inside the job uses these too."""

from __future__ import annotations

import os


def read(path: str, size: int = -1) -> bytes:
    """Return b"" unless it is a readable regular file: a pipe or a device could block."""
    try:
        with open(path if os.path.isfile(path) else os.devnull, "rb") as file:
            return file.read(size)
    except OSError:
        return b""


def replace(path: str, data: bytes, mode: int | None, *, fsync: bool) -> None:
    """Write a new file and rename it, so that a failure leaves the old one intact."""
    draft = f"{path}.{os.urandom(4).hex()}.new"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            if fsync:
                file.flush()
                os.fsync(file.fileno())
        if mode is not None:
            os.chmod(draft, mode)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)


def list_directory(path: str) -> list[str]:
    """Return the sorted names, or none if the directory cannot be read."""
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def current_directory() -> str:
    """Return "/" if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return "/"
