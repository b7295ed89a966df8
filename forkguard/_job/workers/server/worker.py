"""Turns a child of the server into the worker that the rank asked for."""

from __future__ import annotations

import atexit
import os
import sys
import traceback

from forkguard._job.workers import channel, descriptors, packing, surroundings
from forkguard._job.workers.libraries.snapshot import Snapshot


def run(end: channel.Socket, snapshot: Snapshot) -> int:
    """Return the exit code."""
    atexit._clear()
    channel.send(end, (os.getpid(), ""))
    end = descriptors.receive_all(end)
    (around, label, parent_sentinel, is_awaited), _ = channel.receive(end)
    try:
        surroundings.restore(around)
        process = packing.unpack(label, snapshot)
        surroundings.let_signals_in(around)
    except BaseException as error:
        failure = (
            f"{packing.in_hand()} could not be rebuilt in the worker ({error!r}). Create it "
            f"inside the worker, or give its class a working __reduce__.\n{traceback.format_exc()}"
        )
        if is_awaited:
            channel.send(end, failure)
        else:
            message = f"forkguard.NotCarriedError: {failure}"
            os.write(2, message.encode(errors="backslashreplace"))
        os._exit(1)  # At once: no half-built copy may be finalized.
    if is_awaited:
        channel.send(end, "")
    end.close()

    if sys.version_info < (3, 12, 4):
        return int(process._bootstrap(parent_sentinel=parent_sentinel))
    # Later releases leave the exit functions to the code that forked.
    atexit._clear()
    for package in ("multiprocessing", "multiprocess"):
        if util := sys.modules.get(f"{package}.util"):
            atexit.register(util._exit_function)
    try:
        return int(process._bootstrap(parent_sentinel=parent_sentinel))
    finally:
        atexit._run_exitfuncs()
