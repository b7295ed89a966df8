"""Reaches a running job: through the files that its watchdogs poll (csrc/stalls/control_files.c),
and, on this host, by reading its processes' memory."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import json
import os
import re
import time
from typing import Any, Iterable, Iterator, NamedTuple

from forkguard import installation
from forkguard._util import processes, trusted_paths
from forkguard.records import runs
from forkguard.records.reader import NEWEST_FORMAT, Header
from forkguard.records.runs import names

QUIET, RINGING, ENDING = range(3)
_FILE_SIZE = 128
_LARGEST_PORTRAIT = 1 << 17


class Bell(NamedTuple):
    stall: int = 0
    phase: int = QUIET


def _path(run: runs.Run, name: str) -> str:
    return os.path.join(run.directory, ".live", run.id, name)


def _open(run: runs.Run, name: str, flags: int) -> int:
    """Follow no link: root may be looking at a user's run, whose id is whatever its records say."""
    if not re.fullmatch(r"[\w-]*", run.id, re.A):
        raise OSError(errno.EINVAL, f"{run.id!r:.80} is no run's id")
    with contextlib.ExitStack() as stack:
        parent = os.open(run.directory, os.O_PATH)
        stack.callback(os.close, parent)
        for level in filter(None, (".live", run.id)):
            if flags & os.O_CREAT:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(level, 0o700, dir_fd=parent)
            parent = os.open(level, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            stack.callback(os.close, parent)
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=parent)


def _store(run: runs.Run, name: str, fields: str) -> None:
    with open(_open(run, name, os.O_WRONLY | os.O_CREAT), "wb") as file:
        file.write(f"format: 1\n{fields}".ljust(_FILE_SIZE, "\n").encode())


def read_bell(run: runs.Run) -> Bell:
    with contextlib.suppress(OSError), open(_open(run, "bell", os.O_RDONLY), "rb") as file:
        if trusted_paths.is_foreign(os.fstat(file.fileno()), run.directory):
            return Bell()
        match = re.match(rb"format: 1\nstall: (\d+)\nphase: (\d)", file.read(_FILE_SIZE) or b"")
        if match:
            return Bell(int(match[1]), int(match[2]))
    return Bell()


def ask(run: runs.Run) -> int:
    """Ask every watchdog for a dump, and return the number that the answers will carry."""
    token = time.time_ns() // 1000
    _store(run, "ask", f"token: {token}\n")
    return token


@contextlib.contextmanager
def supervising(run: runs.Run) -> Iterator[None]:
    """Tell the ranks that somebody will print their dumps, so that they need not."""
    with contextlib.suppress(OSError):
        _store(run, "supervisor", "")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(_path(run, "supervisor"))


@functools.lru_cache(maxsize=None)
def _shim() -> ctypes.CDLL:
    return ctypes.CDLL(os.path.join(installation.package_directory() or "", installation.SHIM_NAME))


def _portrait(pid: int) -> Any:
    buffer = ctypes.create_string_buffer(_LARGEST_PORTRAIT)
    _shim().forkguard_portrait(pid, buffer, ctypes.c_size_t(len(buffer)))
    portrait = json.loads(buffer.value or b"{}")
    return portrait if portrait.get("pid") else None


def own_record(kind: str, **fields: object) -> dict[str, object]:
    now = time.time_ns() // 1000
    own = {"host": os.uname().nodename, "pid": os.getpid()}
    return {"type": kind, "time_us": now, "format": NEWEST_FORMAT, **own, **fields}


def look_from_outside(
    header: Header, children: Iterable[int], **fields: object
) -> Iterator[dict[str, object]]:
    """Yield the records that a watchdog would write for a process of this host."""
    pid = header.identity[1]
    whose = {"pid": pid, "rank": header.rank, "world_size": header.world_size, "dump": 0}
    for kind, portrayed in (*(("child", child) for child in children), ("dump", pid)):
        portrait = _portrait(portrayed)
        if portrait:
            yield own_record(kind, **whose, process=portrait, **(fields if kind == "dump" else {}))


def children_of(header: Header, table: dict[int, processes.Status]) -> list[int]:
    return processes.descendants([header.identity[1]], table)


def keep(run: runs.Run, records: Iterable[dict[str, object]]) -> None:
    """Add to the run's records, in a file that counts as no process of the job."""
    lines = [own_record("observer", run=run.id), *records]
    name = names.for_own_file(run.id, time.time_ns() // 1000)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(os.path.join(run.directory, name), flags, 0o600), "w") as file:
        file.write("".join(f"{json.dumps(line)}\n" for line in lines))
