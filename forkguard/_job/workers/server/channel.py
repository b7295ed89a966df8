"""Sends marshalled messages and file descriptors over a socket pair."""

from __future__ import annotations

import _socket
import array
import errno
import marshal
import time
from typing import Any, Sequence

MAX_DESCRIPTORS = 250  # The kernel takes 253 in one message.
_LENGTH_BYTES = 8
_ATTEMPTS = 3000

Socket = _socket.socket


def pair() -> tuple[Socket, Socket]:
    one, other = (from_descriptor(end.detach()) for end in _socket.socketpair())
    return one, other


def from_descriptor(descriptor: int) -> Socket:
    end = Socket(fileno=descriptor)
    end.setblocking(True)  # The job may have set a default timeout.
    return end


def send(end: Socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    body = marshal.dumps(message)
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, array.array("i", descriptors))]
    length = len(body).to_bytes(_LENGTH_BYTES, "little")
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            end.sendmsg([length], rights if descriptors else [], _socket.MSG_NOSIGNAL)
            break
        except OSError as error:
            # `ulimit -n` also limits the descriptors in transit, for all of a user's processes.
            if error.errno != errno.ETOOMANYREFS or not attempts_left:
                raise
            time.sleep(0.01)
    end.sendall(body, _socket.MSG_NOSIGNAL)


def receive(end: Socket) -> tuple[Any, list[int]]:
    """Raise EOFError if the other end is closed."""
    descriptors = array.array("i")
    room = _socket.CMSG_SPACE(MAX_DESCRIPTORS * descriptors.itemsize)
    length, rights, _, _ = end.recvmsg(_LENGTH_BYTES, room, _socket.MSG_CMSG_CLOEXEC)
    if not length:
        raise EOFError
    for _, _, data in rights:
        descriptors.frombytes(data)
    body = bytearray(int.from_bytes(length, "little"))
    missing = memoryview(body)
    while missing:
        received = end.recv_into(missing)
        if not received:
            raise EOFError
        missing = missing[received:]
    return marshal.loads(body), list(descriptors)
