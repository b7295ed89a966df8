"""Turns a child of the server into the worker that the rank asked for."""

from __future__ import annotations

import atexit
import os
import sys
import traceback

from forkguard._job.workers.base.packages import multiprocessing_modules
from forkguard._job.workers.libraries.snapshot import Snapshot
from forkguard._job.workers.server import channel, descriptors, payload
from forkguard.errors import NotCarriedError


def run(end: channel.Socket, snapshot: Snapshot) -> int:
    """Return the exit code."""
    atexit._clear()
    channel.send(end, (os.getpid(), ""))
    end = descriptors.receive_all(end)
    (packed, parent_sentinel, is_rank_waiting), _ = channel.receive(end)
    try:
        process = payload.unpack(packed, snapshot)
    except NotCarriedError as error:
        cause = error.__cause__ or error
        trace = traceback.format_exception(type(cause), cause, cause.__traceback__)
        failure = "".join([f"{error}\n", *trace])
        if is_rank_waiting:
            channel.send(end, failure)
        else:
            os.write(2, f"forkguard.NotCarriedError: {failure}".encode(errors="backslashreplace"))
        os._exit(1)  # At once: the finalizer of a half-built copy could delete the rank's files.
    if is_rank_waiting:
        channel.send(end, "")
    end.close()

    if sys.version_info < (3, 12, 4):
        return int(process._bootstrap(parent_sentinel=parent_sentinel))
    # In later releases, multiprocessing leaves the exit functions to the code that forked.
    atexit._clear()
    for util in multiprocessing_modules("util"):
        atexit.register(util._exit_function)
    try:
        return int(process._bootstrap(parent_sentinel=parent_sentinel))
    finally:
        atexit._run_exitfuncs()
