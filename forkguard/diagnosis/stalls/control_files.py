"""The files that a running job's watchdogs poll: see csrc/stalls/control_files.h."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import time
from typing import Iterable, Iterator, NamedTuple

from forkguard._util import trusted_paths
from forkguard.records import runs
from forkguard.records.runs.layout import LIVE

NO_STALL, STALLED, KILLING, RESTARTING = range(4)
_FILE_SIZE = 128
_REQUESTS = "findings"
STALL_REQUEST = "57a11000"  # how the name of a request for a stall begins


class Announcement(NamedTuple):
    stall: int = 0
    phase: int = NO_STALL


def _open(run: runs.Run, path: str, flags: int) -> int:
    """Follow no symlink: root may be reading a user's run, and the id comes from its records."""
    if not re.fullmatch(r"[\w-]*", run.id, re.A):
        raise OSError(errno.EINVAL, f"{run.id!r:.80} is not a valid run id")
    with contextlib.ExitStack() as stack:
        parent = os.open(run.directory, os.O_PATH)
        stack.callback(os.close, parent)
        *subdirectories, name = path.split("/")
        for level in filter(None, (LIVE, run.id, *subdirectories)):
            if flags & os.O_CREAT:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(level, 0o700, dir_fd=parent)
            parent = os.open(level, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            stack.callback(os.close, parent)
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=parent)


def _store(run: runs.Run, name: str, fields: str) -> None:
    with open(_open(run, name, os.O_WRONLY | os.O_CREAT), "wb") as file:
        file.write(f"format: 1\n{fields}".ljust(_FILE_SIZE, "\n").encode())


def _load(run: runs.Run, name: str) -> bytes:
    with contextlib.suppress(OSError), open(_open(run, name, os.O_RDONLY), "rb") as file:
        if not trusted_paths.is_foreign(os.fstat(file.fileno()), run.directory):
            return file.read(_FILE_SIZE) or b""
    return b""


def read_announcement(run: runs.Run) -> Announcement:
    match = re.match(rb"format: 1\nstall: (\d+)\nphase: (\d)", _load(run, "announcement"))
    return Announcement(int(match[1]), int(match[2])) if match else Announcement()


def read_idle_stamp(run: runs.Run) -> bytes:
    """It changes whenever a process finds that it makes no progress."""
    return _load(run, "idle").partition(b"stamp:")[2]


def claim(run: runs.Run, name: str) -> bool:
    """Only the first process of the run to ask gets True."""
    try:
        os.close(_open(run, name, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def request_dumps(run: runs.Run) -> int:
    """Ask every watchdog for a dump, and return the id that the dumps will carry."""
    request = time.time_ns() // 1000
    for name in ("ask", "changes"):
        _store(run, name, f"stamp: {request}\n")
    return request


def finding_requests(run: runs.Run) -> set[str]:
    """Return those that nobody has answered: see csrc/output/on_finding.h."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        directory = _open(run, _REQUESTS, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, directory)
        return {entry.name for entry in os.scandir(directory) if not entry.stat().st_size}
    return set()


def answer_finding_requests(run: runs.Run, requests: Iterable[str]) -> None:
    for name in requests:
        with contextlib.suppress(OSError), open(
            _open(run, f"{_REQUESTS}/{name}", os.O_WRONLY), "wb"
        ) as file:
            file.truncate(1)  # This works on a full disk.


@contextlib.contextmanager
def supervising(run: runs.Run, name: str = "supervisor") -> Iterator[None]:
    """Tell the ranks that this process will report their dumps, or whatever `name` stands for."""
    with contextlib.suppress(OSError):
        _store(run, name, "")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(run.directory, LIVE, run.id, name))
