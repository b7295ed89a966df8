"""A probe changes something in the rank, and returns what a worker then finds."""

import ctypes
import multiprocessing
import os
import sys

fork = multiprocessing.get_context("fork")


def start_server(when):
    """Start the fabric, and so the server, if the command line names this moment."""
    if when not in sys.argv:
        return
    if "no-fabric" in sys.argv:
        in_worker(int)  # The first worker starts the server too.
        return
    is_spawned = "spawned" in sys.argv  # With the fabric running, the server cannot be a fork.
    providers = ctypes.byref(ctypes.c_void_p())
    fabric = ctypes.CDLL("libfabric.so.1")
    fabric.fi_getinfo(0x10005, None, None, ctypes.c_uint64(0), None, providers)
    if is_spawned:
        import forkguard

        forkguard.install(workers="server", out="records")


def in_worker(function):
    ours, theirs = fork.Pipe()
    worker = fork.Process(target=lambda: theirs.send(function()))
    worker.start()
    worker.join()
    return ours.recv() if worker.exitcode == 0 else "THE WORKER FAILED"


def run_probes(namespace):
    only = os.environ.get("PROBE", "")
    for name, probe in list(namespace.items()):
        if name.startswith(f"probe_{only}"):
            sys.stdout.write(f"{name}: {probe()}\n")
