"""Finds the MPI and the fabric libraries where the job would find them."""

from __future__ import annotations

import functools
import itertools
import os
import re
import shutil
import sys
from typing import Iterable, Iterator, Mapping, Sequence

from forkguard._util import files
from forkguard._util.files import list_directory
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.host.interpreter import Installation
from forkguard.diagnosis.host.model import Library

_OPEN_MPI = ("libmpi.so.40", "libmpi.so.20")
_MPICH = ("libmpi.so.12", "libmpich.so.12")
_SONAMES = {
    "libfabric": ("libfabric.so.1",),
    "libibverbs": ("libibverbs.so.1",),
    "nccl-plugin": ("libnccl-net.so", "libnccl-net-ofi.so"),
}
# auditwheel renames a bundled copy to libfabric-1a2b3c4d.so.1.
_ANY_COPY = re.compile(r"(libfabric|libibverbs)(-[0-9a-f]+)*\.so(\.\d+)*")
_DEFAULT_DIRECTORIES = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")


def _elf_kind(path: str) -> bytes | None:
    """Return the ELF class and machine: b"" if the file is not ELF, None if it is unreadable."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    header = files.read(path, 20)
    return header[4:5] + header[18:20] if header.startswith(b"\x7fELF") else b""


def _is_picked_by_loader(path: str) -> bool:
    """ld.so skips a library for another architecture, but stops its search at a damaged one."""
    kind = _elf_kind(path)
    return kind is not None and kind in (b"", _elf_kind(sys.executable) or kind)


def _in_directories(directories: Iterable[str], names: Sequence[str]) -> Iterator[str]:
    paths = (os.path.join(directory, name) for directory in directories for name in names)
    return map(os.path.abspath, filter(_is_picked_by_loader, paths))


@functools.lru_cache(maxsize=None)
def _ld_so_cache() -> list[str]:
    """Return the paths in the cache. Every version of its format stores them as C strings."""
    texts = files.read("/etc/ld.so.cache").split(b"\0")
    return [os.fsdecode(text) for text in texts if text[:1] == b"/"]


def _in_system(names: Sequence[str]) -> Iterator[str]:
    for name in names:
        cached = (path for path in _ld_so_cache() if path.endswith(f"/{name}"))
        yield from filter(_is_picked_by_loader, cached)
    yield from _in_directories(_DEFAULT_DIRECTORIES, names)


def _library_path(environment: Mapping[str, str]) -> list[str]:
    value = environment.get("LD_LIBRARY_PATH")
    return re.split("[:;]", value) if value else []


def _under_prefixes(prefixes: Iterable[str], *directories: str) -> list[str]:
    own = (prefix for prefix in prefixes if prefix not in ("/", "/usr"))
    return [os.path.join(prefix, directory) for prefix in own for directory in directories]


def _first(name: str, **places: Iterable[str]) -> Iterator[Library]:
    for source, paths in places.items():
        for path in paths:
            yield Library(name, path, source.replace("_", "-"))
            return


def _mpi(python: Installation, environment: Mapping[str, str]) -> Iterator[Library]:
    launcher = shutil.which("mpirun") or shutil.which("mpiexec")
    program = os.path.realpath(launcher) if launcher else ""
    is_mpich = any(word in os.path.basename(program) for word in ("hydra", "mpich"))
    names = (*(_MPICH + _OPEN_MPI if is_mpich else _OPEN_MPI + _MPICH), "libmpi.so")
    prefixes = [os.path.dirname(os.path.dirname(program))] if program else []
    return _first(
        "mpi",
        python=_in_directories(_under_prefixes(python.prefixes, "lib"), names),
        library_path=_in_directories(_library_path(environment), names),
        mpirun=_in_directories(_under_prefixes(prefixes, "lib", "lib64", "lib/release"), names),
        system=_in_system(names),
    )


def _copies(paths: Iterable[str], source: str) -> Iterator[Library]:
    for path in paths:
        match = _ANY_COPY.fullmatch(os.path.basename(path))
        if match and _is_picked_by_loader(path):
            yield Library(match[1], os.path.abspath(path), source)


def _bundled_files(import_path: Iterable[str]) -> Iterator[str]:
    for root in import_path:
        names = list_directory(root)
        directories = [name for name in names if name.endswith(".libs")]
        packages = [name for name in names if "." not in name]
        packages += [f"nvidia/{name}" for name in list_directory(os.path.join(root, "nvidia"))]
        directories += [f"{name}/{inner}" for name in packages for inner in ("lib", ".libs")]
        for directory in (os.path.join(root, directory) for directory in directories):
            yield from (os.path.join(directory, name) for name in list_directory(directory))


def _all(python: Installation, environment: Mapping[str, str]) -> Iterator[Library]:
    yield from _mpi(python, environment)
    preloaded = list(_copies(re.split("[ :]", environment.get("LD_PRELOAD", "")), "preload"))
    yield from preloaded
    for name, sonames in _SONAMES.items():
        if any(library.name == name for library in preloaded):
            continue
        directories = _under_prefixes(python.prefixes, "lib", "lib/libfabric")
        yield from _first(name, python=_in_directories(directories, sonames))
        yield from _first(
            name,
            library_path=_in_directories(_library_path(environment), sonames),
            system=_in_system(sonames),
        )
    yield from _copies(_bundled_files(python.import_path), "wheel")


def distinct(libraries: Iterable[Library]) -> list[Library]:
    by_file = group_by(libraries, lambda library: os.path.realpath(library.path))
    return [first for first, *_ in by_file.values()]


def find(python: Installation, environment: Mapping[str, str]) -> list[Library]:
    """Return the MPI first. Libraries that it loads by itself are found later, by its probe."""
    return distinct(_all(python, environment))


def has_nccl(python: Installation, environment: Mapping[str, str]) -> bool:
    names = ("libnccl.so.2", "librccl.so.1", "librccl.so")
    directories = [*_under_prefixes(python.prefixes, "lib"), *_library_path(environment)]
    bundled = (path for path in _bundled_files(python.import_path) if path.endswith(names))
    return any(itertools.chain(_in_directories(directories, names), _in_system(names), bundled))


def rdma_core_release(path: str) -> str | None:
    """libibverbs.so.1.14.44.0 is from rdma-core 44.0."""
    match = re.search(r"\.so\.1\.\d+\.(\d+\.\d+)$", os.path.realpath(path))
    return match[1] if match else None
