"""Writes a bundle: this package and its wrapper scripts, with no absolute path in them."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path, PurePath
from typing import Iterator

import forkguard
from forkguard import installation
from forkguard.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
MANIFEST = "forkguard-bundle.json"

_PACKAGE = "lib/forkguard"
_PROGRAMS = ("bin/forkguard", "forkguard-run")

# Each file outside the package, with its source in the package's _bundle directory.
_OWN_FILES = {
    **dict.fromkeys(_PROGRAMS, "wrapper.sh"),
    "libexec/forkguard": "start.py",
    "libexec/without-python.sh": "without-python.sh",
    "README": "README",
}


def _tree(root: Path, pattern: str, prefix: str) -> Iterator[tuple[str, Path]]:
    for path in sorted(root.rglob(pattern)):
        name = path.relative_to(root)
        if path.is_file() and "__pycache__" not in name.parts:
            yield f"{prefix}/{name}", path


def _contents() -> dict[str, Path]:
    package = Path(installation.package_directory() or "")
    return {
        **dict(_tree(package, "*", _PACKAGE)),
        # An image's Python before 3.11 has no TOML reader. tomllib is tomli under another name.
        **dict(_tree(Path(tomllib.__file__).parent, "*.py", "lib/tomli")),
        **{name: package / "_bundle" / source for name, source in _OWN_FILES.items()},
    }


def _earlier_files(directory: Path) -> list[str]:
    """Return what an earlier bundle put there. Refuse a directory that holds anything else."""
    if not os.path.lexists(directory):
        return []
    if not directory.is_dir():
        raise InputError(f"{str(directory)!r} is not a directory")
    if not os.listdir(directory):
        return []
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        version, names = manifest["format"], [PurePath(name) for name in manifest["files"]]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        raise InputError(
            f"{str(directory)!r} is neither empty nor a bundle, so it was left alone: "
            "name a new directory"
        ) from None
    if version != FORMAT:
        raise InputError(
            f"{str(directory)!r} is a bundle of format {version!r}, and this release writes "
            f"{FORMAT}: name a new directory"
        )
    return [str(name) for name in names if not name.is_absolute() and ".." not in name.parts]


def _replace(path: Path, data: bytes, mode: int = 0o644) -> None:
    """By renaming: a running job has the shim mapped, and would crash if it were overwritten."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.chmod(draft, mode)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def _write_manifest(directory: Path, names: set[str]) -> None:
    manifest = {"format": FORMAT, "version": forkguard.__version__, "files": sorted(names)}
    _replace(directory / MANIFEST, f"{json.dumps(manifest, indent=1)}\n".encode())


def write(target: str) -> None:
    """Make the bundle, or update it in place. Files that it did not write stay."""
    directory, contents = Path(target), _contents()
    earlier = set(_earlier_files(directory))
    umask = os.umask(0o022)  # A container often runs as another user.
    try:
        # First, so that a bundle which was cut short can be written again.
        _write_manifest(directory, {*earlier, *contents})
        for name, source in contents.items():
            _replace(directory / name, source.read_bytes(), 0o755 if name in _PROGRAMS else 0o644)
        for name in earlier - set(contents):
            with contextlib.suppress(FileNotFoundError):
                (directory / name).unlink()
        _write_manifest(directory, set(contents))
    finally:
        os.umask(umask)
