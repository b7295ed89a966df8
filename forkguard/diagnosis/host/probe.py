"""One trial: start a library, take the shim's verdict, and then fork for real."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import signal
from typing import Any, Mapping

import forkguard
from forkguard._util.text import signal_name
from forkguard.catalogue import variables
from forkguard.diagnosis.host import fabrics, libraries, machine, mpi
from forkguard.diagnosis.host.model import Trial, as_tuples
from forkguard.diagnosis.host.throwaway import Ending, Tell, Throwaway
from forkguard.errors import ForkguardError

_PR_SET_DUMPABLE = 4
_LONGEST_QUOTE = 200


def _tell_verdict(trial: Trial, tell: Tell) -> None:
    assessment = forkguard.check()
    loaded = assessment.fabric["libraries"]
    for library in loaded:
        if library["path"] == os.path.realpath(trial.library.path) and library["version"]:
            tell(version=library["version"])
    tell(
        foreseen=assessment.verdict,
        problem=assessment.problem,
        conditions=assessment.conditions,
        values=assessment.values,
        copy_on_fork=assessment.fabric["copy_on_fork"],
        copy_on_fork_reported=assessment.fabric.get("copy_on_fork_reported"),
        loaded=[(library["name"], library["path"]) for library in loaded],
    )


def _tell_inference(node: str, tell: Tell) -> None:
    """The trial has registered nothing, so the shim has not seen what a job would show it."""
    fabric = forkguard.check().fabric
    copies, is_reported = fabric["copy_on_fork"], fabric.get("copy_on_fork_reported", False)
    holding = {
        "copy-on-fork": copies,
        "copy-on-fork-unknown": copies is None,
        "out-of-tree-rdma": copies is None and is_reported,
    }
    kernel = [name for name, holds in holding.items() if holds]
    if node in machine.verbs_nodes():
        if not copies:
            tell(
                foreseen="unknown",
                problem="fork-corrupts-memory",
                conditions=["undecided", *kernel],
            )
        elif variables.turns_verbs_fork_support_on(os.environ):
            conditions = ["undecided", "marked", "marked-by-variable", *kernel]
            tell(foreseen="unknown", problem="child-segfault", conditions=conditions)
    elif fabrics.would_libcxi_mark(is_reported):
        conditions = ["slingshot", "marked-by-cxi", *kernel]
        tell(foreseen="child-may-crash", problem="child-segfault", conditions=conditions)


def _fork(registered: Any, tell: Tell) -> None:
    for number in (signal.SIGABRT, signal.SIGSEGV):
        signal.signal(number, signal.SIG_DFL)
    # A core_pattern that pipes to a program pays no heed to the size limit.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))
    tell(is_forking=True)
    try:
        child = os.fork()
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise ForkguardError(f"the fork failed: {error.strerror}") from None
        tell(outcome="no-memory")
        return
    if child == 0:
        os._exit(0 if registered is None or registered[0] == b"\1" else 1)
    status = os.waitpid(child, 0)[1]
    killer = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
    if status and killer != signal.SIGSEGV:
        fate = f"was killed by {signal_name(killer)}" if killer else "failed"
        raise ForkguardError(f"the child of the fork {fate}")
    tell(outcome="child-segfault" if status else "returned")


def _conduct(trial: Trial, tell: Tell) -> None:
    # The shim comes in first, to see each handler arrive. Under `forkguard run` it must not act.
    unstarted = forkguard.check()
    if not unstarted.fabric:
        raise ForkguardError(unstarted.evidence[0])
    forkguard.uninstall()

    name, path, _ = trial.library
    registered = None
    if name == "nccl-plugin":
        mpi.load(path)
        _tell_verdict(trial, tell)
        tell(outcome="not-tried", detail="it was only loaded, to find its libfabric")
        return
    if name == "mpi":
        mpi.start(path, tell)
    elif name == "libfabric":
        fabrics.start_libfabric(path, tell)
    elif name == "device":
        fabrics.open_device(path, tell, with_huge_page=trial.with_huge_page)
    else:
        registered = fabrics.start_verbs(path, tell, with_huge_page=trial.with_huge_page)
        if registered is None:
            tell(outcome="not-tried", detail="it has a driver for none of the devices")
            return
    _tell_verdict(trial, tell)
    if name == "device":
        _tell_inference(path, tell)
    _fork(registered, tell)


def start(trial: Trial, environment: Mapping[str, str], seconds: float) -> Throwaway:
    # What is imported here is imported once for all trials.
    assert callable(forkguard.check)
    if trial.library.name in ("libfabric", "libibverbs", "device"):
        fabrics.declarations()
    return Throwaway(lambda tell: _conduct(trial, tell), environment, seconds)


def _failure(ending: Ending, seconds: float) -> str:
    if "error" in ending.facts:
        return str(ending.facts["error"])
    moment = "at the fork" if ending.facts.get("is_forking") else "while starting it"
    words = " ".join(re.sub(r"[-*=]{3,}", " ", ending.output).split())
    quote = words if len(words) <= _LONGEST_QUOTE else f"{words[:_LONGEST_QUOTE]}..."
    return f"the process {ending.describe(seconds)} {moment}" + (f': "{quote}"' if quote else "")


def conclude(trial: Trial, ending: Ending, seconds: float) -> Trial:
    facts = {name: as_tuples(fact) for name, fact in ending.facts.items() if name in Trial._fields}
    if trial.library.name == "libibverbs":
        facts["version"] = libraries.rdma_core_release(trial.library.path)
    if "outcome" in facts:
        return trial._replace(**facts)
    if ending.facts.get("is_forking") and ending.status == -signal.SIGABRT:
        return trial._replace(**facts, outcome="aborted")
    return trial._replace(**facts, outcome="failed", detail=_failure(ending, seconds))
