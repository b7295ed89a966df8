"""One probe: start a library in a child process, get the shim's verdict, and really fork."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import signal
from functools import partial
from typing import Any, Mapping, Sequence

import forkguard
from forkguard._util.text import signal_name
from forkguard.catalogue import variables
from forkguard.diagnosis.host import fabrics, libraries, machine, mpi
from forkguard.diagnosis.host.model import Probe, as_tuples
from forkguard.diagnosis.host.probe_process import ProcessResult, Send, run_in_children
from forkguard.errors import ForkguardError

_PR_SET_DUMPABLE = 4
_LONGEST_QUOTE = 200


def _send_verdict(probe: Probe, send: Send) -> None:
    assessment = forkguard.check()
    loaded = assessment.fabric["libraries"]
    for library in loaded:
        if library["path"] == os.path.realpath(probe.library.path) and library["version"]:
            send(version=library["version"])
    send(
        predicted=assessment.fabric_verdict,
        problem=assessment.problem,
        conditions=assessment.conditions,
        values=assessment.values,
        copy_on_fork=assessment.fabric["copy_on_fork"],
        copy_on_fork_reported=assessment.fabric.get("copy_on_fork_reported"),
        loaded=[(library["name"], library["path"]) for library in loaded],
    )


def _send_inferred_verdict(node: str, send: Send) -> None:
    """A device probe registers no memory, so infer the verdict for a job that does."""
    fabric = forkguard.check().fabric
    copies, is_reported = fabric["copy_on_fork"], fabric.get("copy_on_fork_reported", False)
    candidates = {
        "copy-on-fork": copies,
        "copy-on-fork-unknown": copies is None,
        "out-of-tree-rdma": copies is None and is_reported,
    }
    kernel = [name for name, holds in candidates.items() if holds]
    if node in machine.verbs_nodes():
        if not copies:
            conditions = ["undecided", *kernel]
            send(predicted="unknown", problem="fork-corrupts-memory", conditions=conditions)
        elif variables.turns_verbs_fork_support_on(os.environ):
            conditions = ["undecided", "marked", "marked-by-variable", *kernel]
            send(predicted="unknown", problem="child-segfault", conditions=conditions)
    elif fabrics.would_libcxi_mark(is_reported):
        conditions = ["slingshot", "marked-by-cxi", *kernel]
        send(predicted="child-may-crash", problem="child-segfault", conditions=conditions)


def _fork(registered: Any, send: Send) -> None:
    for number in (signal.SIGABRT, signal.SIGSEGV):
        signal.signal(number, signal.SIG_DFL)
    # RLIMIT_CORE is ignored when core_pattern pipes to a program, so disable dumps this way too.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))
    send(is_forking=True)
    try:
        child = os.fork()
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise ForkguardError(f"the fork failed: {error.strerror}") from None
        send(outcome="no-memory")
        return
    if child == 0:
        os._exit(0 if registered is None or registered[0] == b"\1" else 1)
    status = os.waitpid(child, 0)[1]
    fatal_signal = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
    if status and fatal_signal != signal.SIGSEGV:
        how = f"was killed by {signal_name(fatal_signal)}" if fatal_signal else "failed"
        raise ForkguardError(f"the child of the fork {how}")
    send(outcome="child-segfault" if status else "returned")


def _run(probe: Probe, send: Send) -> None:
    # check() loads the shim, which must be there before the library registers its fork handlers.
    # uninstall() keeps it from curing or refusing the fork when doctor is under `forkguard run`.
    initial = forkguard.check()
    if not initial.fabric:
        raise ForkguardError(initial.evidence[0])
    forkguard.uninstall()

    name, path, _ = probe.library
    registered = None
    if name == "nccl-plugin":
        mpi.load(path)
        _send_verdict(probe, send)
        send(outcome="not-tried", detail="it was only loaded, to find its libfabric")
        return
    if name == "mpi":
        mpi.start(path, send)
    elif name == "libfabric":
        fabrics.start_libfabric(path, send)
    elif name == "device":
        fabrics.open_device(path, send, with_huge_page=probe.with_huge_page)
    else:
        registered = fabrics.start_verbs(path, send, with_huge_page=probe.with_huge_page)
        if registered is None:
            send(outcome="not-tried", detail="it has no driver for any of the devices")
            return
    _send_verdict(probe, send)
    if name == "device":
        _send_inferred_verdict(path, send)
    _fork(registered, send)


def _failure(result: ProcessResult) -> str:
    if "error" in result.facts:
        return str(result.facts["error"])
    moment = "at the fork" if result.facts.get("is_forking") else "while starting it"
    words = " ".join(re.sub(r"[-*=]{3,}", " ", result.output).split())
    quote = words if len(words) <= _LONGEST_QUOTE else f"{words[:_LONGEST_QUOTE]}..."
    return f"the process {result.describe()} {moment}" + (f': "{quote}"' if quote else "")


def _probe_result(probe: Probe, result: ProcessResult) -> Probe:
    """Fill in a planned probe with what its process sent, and how it ended."""
    facts = {name: as_tuples(fact) for name, fact in result.facts.items() if name in Probe._fields}
    if probe.library.name == "libibverbs":
        facts["version"] = libraries.rdma_core_release(probe.library.path)
    if "outcome" in facts:
        return probe._replace(**facts)
    if result.facts.get("is_forking") and result.status == -signal.SIGABRT:
        return probe._replace(**facts, outcome="aborted")
    return probe._replace(**facts, outcome="failed", detail=_failure(result))


def run_probes(
    plans: Sequence[Probe], environment: Mapping[str, str], timeout: float
) -> list[Probe]:
    # Import the API and parse the C declarations once, in the parent, instead of in every child.
    assert callable(forkguard.check)
    if any(plan.library.name in ("libfabric", "libibverbs", "device") for plan in plans):
        fabrics.declarations()
    results = run_in_children([partial(_run, plan) for plan in plans], environment, timeout)
    return list(map(_probe_result, plans, results))
