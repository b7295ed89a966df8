"""Stops a test that waits for a deadlocked child.

Ending the child would not be enough: a pool replaces it, and waits for its task for ever. So the
watchdog signals the main thread, which raises.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import TYPE_CHECKING, Callable, Iterable, Iterator

import pytest

from forkguard._util import processes
from forkguard.catalogue.threads import DEADLOCK
from forkguard.diagnosis.trip_findings import severity_of
from forkguard.records.trips import Trip

if TYPE_CHECKING:
    from forkguard._job.shim import Shim

_PHASES = ("pytest_runtest_setup", "pytest_runtest_call", "pytest_runtest_teardown", "collect")


def _is_doomed(trip: Trip) -> bool:
    may_go_on = trip.fork.is_cured or (trip.has_timeout and severity_of(trip) != "error")
    return trip.fork.problem == DEADLOCK and not may_go_on


def end_doomed_children(trips: Iterable[Trip]) -> None:
    """Otherwise multiprocessing waits for them as Python exits, and they keep its output open."""
    for fork in (trip.fork for trip in trips if _is_doomed(trip)):
        if processes.is_descendant(fork.host, fork.pid):
            with contextlib.suppress(OSError):
                os.kill(fork.pid, signal.SIGKILL)


def _running_phase(frame: FrameType | None) -> FrameType | None:
    """pytest catches an exception only around the tests' own code."""
    while frame and not (
        frame.f_code.co_name in _PHASES and frame.f_globals.get("__name__") == "_pytest.runner"
    ):
        frame = frame.f_back
    return frame


class DeadlockStopper:
    def __init__(self, failing_trips: Callable[[], Iterable[Trip]]) -> None:
        self._failing_trips = failing_trips
        self._stopped: FrameType | None = None

    def _on_signal(self, _number: int, frame: FrameType | None) -> None:
        phase = _running_phase(frame)
        may_raise = phase and phase is not self._stopped
        doomed = list(filter(_is_doomed, self._failing_trips())) if may_raise else []
        if not doomed:
            return
        self._stopped = phase
        end_doomed_children(doomed)
        pytest.fail("forkguard stopped this test, whose child is deadlocked", pytrace=False)

    @contextlib.contextmanager
    def watching(self, shim: Shim) -> Iterator[None]:
        number, before = signal.SIGRTMAX - 3, shim.watching()
        is_main = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as stack:
            if is_main and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
                shim.signal_deadlocks(number)
                stack.callback(shim.signal_deadlocks, 0)
            if not before.watch:
                shim.watch(before._replace(watch=True))
                stack.callback(shim.watch, before)
            yield
