"""Gives a worker the rank's descriptors under the same numbers, as a fork would."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import resource
from typing import Collection

from forkguard._job.workers.server import channel


def list_open() -> dict[int, bool]:
    """Map each open descriptor to whether it survives an exec."""
    found = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            found[number] = os.get_inheritable(number)
    return found


def _send(end: channel.Socket, batch: list[tuple[int, bool]]) -> None:
    try:
        channel.send(end, batch, [number for number, _ in batch])
    except OSError as error:
        # Skip one that another thread has closed, or that is of a kind which cannot be sent.
        if error.errno not in (errno.EBADF, errno.EINVAL):
            raise
        for entry in batch if len(batch) > 1 else ():
            _send(end, [entry])


def send_all(end: channel.Socket, excluded: Collection[int]) -> None:
    table = [entry for entry in list_open().items() if entry[0] not in excluded]
    channel.send(end, max(table)[0])
    for start in range(0, len(table), channel.MAX_DESCRIPTORS):
        _send(end, table[start : start + channel.MAX_DESCRIPTORS])
    channel.send(end, [])


def receive_all(end: channel.Socket) -> channel.Socket:
    """Return the channel, which now has a higher number than any descriptor of the rank."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    highest, _ = channel.receive(end)

    def move_above_all(descriptor: int) -> int:
        moved: int = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, highest + 1)
        os.close(descriptor)
        return moved

    end = channel.from_descriptor(move_above_all(end.detach()))
    while True:
        batch, received = channel.receive(end)
        if not batch:
            return end
        if len(received) != len(batch):
            raise OSError("too many open files: raise `ulimit -n`")
        for (number, is_inheritable), moved in zip(batch, [*map(move_above_all, received)]):
            os.dup2(moved, number, is_inheritable)
            os.close(moved)
