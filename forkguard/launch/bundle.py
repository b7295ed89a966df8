"""Writes a bundle: a folder with this package and its wrapper scripts, which can be moved."""

from __future__ import annotations

import json
import os
import sys
from importlib import metadata
from pathlib import Path, PurePath
from typing import Iterable

import psutil

import forkguard
from forkguard import installation
from forkguard._util import files, launchers
from forkguard._util.ranks import MAX_WORLD_SIZE
from forkguard.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
MANIFEST = "forkguard-bundle.json"

_PROGRAMS = ("bin/forkguard", "forkguard-run")

# Each file outside the package, with its source in the package's _bundle directory.
_OWN_FILES = {
    **dict.fromkeys(_PROGRAMS, "wrapper.sh"),
    "libexec/forkguard": "start.py",
    "libexec/without-python.sh": "without-python.sh",
    "libexec/module.sh": "module.sh",
    "modulefiles/forkguard": "modulefile.tcl",
    "modulefiles/forkguard.lua": "modulefile.lua",
    "README": "README",
}


def _tree(root: Path, pattern: str, prefix: str) -> dict[str, Path]:
    found = {path.relative_to(root): path for path in root.glob(pattern) if path.is_file()}
    return {f"{prefix}/{name}": found[name] for name in found if "__pycache__" not in name.parts}


def _psutil_files(replacement: Path) -> dict[str, Path]:
    """Return psutil's Python files and licence, and a replacement for each of its C extensions."""
    root = Path(psutil.__file__).parent
    copied = {**_tree(root, "*.py", "lib/psutil"), **_tree(root, "LICENSE", "lib/psutil")}
    for extension in root.glob("*.so"):
        copied[f"lib/psutil/{extension.name.partition('.')[0]}.py"] = replacement
    for distribution in metadata.distributions(name="psutil", path=[str(root.parent)]):
        for file in distribution.files or ():
            if file.name == "LICENSE":
                copied["lib/psutil/LICENSE"] = Path(file.locate())
    return copied


def _launchers_for_shell() -> str:
    """Return the tables of _util/launchers.py as the variables that without-python.sh reads."""

    def id_lists(ids: Iterable[tuple[str, tuple[str, ...]]]) -> str:
        return " ".join(",".join([marker, *variables]) for marker, variables in ids)

    job_ids = (launcher.job_id for launcher in launchers.LAUNCHERS if launcher.job_id)
    variables = {
        "rank_variables": " ".join(launcher.rank for launcher in launchers.WITH_RANK),
        "job_ids": id_lists((names[0], names) for names in job_ids),
        "rendezvous_id": id_lists([(launchers.RENDEZVOUS_ID[0], launchers.RENDEZVOUS_ID)]),
        "batch_job_ids": id_lists(launchers.SCHEDULERS.items()),
        "empty_lineage": launchers.EMPTY_LINEAGE,
        "max_world_size": MAX_WORLD_SIZE,
    }
    lines = (f"_fg_{name}='{value}'\n" for name, value in variables.items())
    return "# Generated from forkguard/_util/launchers.py.\n" + "".join(lines)


def _contents() -> dict[str, bytes]:
    package = Path(installation.package_directory() or "")
    sources = {
        **_tree(package, "**/*", "lib/forkguard"),
        # Python before 3.11 has no TOML reader. tomllib is tomli under another name.
        **_tree(Path(tomllib.__file__).parent, "*.py", "lib/tomli"),
        **_psutil_files(package / "_bundle/psutil_extension.py"),
        **{name: package / "_bundle" / source for name, source in _OWN_FILES.items()},
    }
    contents = {name: source.read_bytes() for name, source in sources.items()}
    return {**contents, "libexec/launchers.sh": _launchers_for_shell().encode()}


def _earlier_files(directory: Path) -> list[str]:
    """Return the files of the bundle in this directory. Raise if it holds something else."""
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
    """Replace by renaming: a running job has the shim mapped, and overwriting would crash it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(str(path), data, mode, fsync=False)  # There are hundreds, and all are copies.


def _write_manifest(directory: Path, names: set[str]) -> None:
    manifest = {"format": FORMAT, "version": forkguard.__version__, "files": sorted(names)}
    _replace(directory / MANIFEST, f"{json.dumps(manifest, indent=1)}\n".encode())


def write(target: str) -> None:
    """Make the bundle, or update it in place. Files that it did not write stay."""
    directory, contents = Path(target), _contents()
    earlier = set(_earlier_files(directory))
    umask = os.umask(0o022)  # A container often runs as another user.
    try:
        # The manifest comes first, so that a half-written directory is recognised as a bundle.
        _write_manifest(directory, {*earlier, *contents})
        for name, data in contents.items():
            _replace(directory / name, data, 0o755 if name in _PROGRAMS else 0o644)
        for name in earlier - set(contents):
            (directory / name).unlink(missing_ok=True)
        _write_manifest(directory, set(contents))
    finally:
        os.umask(umask)
