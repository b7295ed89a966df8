"""The shim's functions (csrc/hooks/api.c), reached through ctypes."""

from __future__ import annotations

import ctypes
import functools
import os
from json import loads  # Bound now: a test under the pytest plugin may mock json.loads.
from typing import Any, Callable, NamedTuple

from forkguard import installation
from forkguard.errors import ForkguardError
from forkguard.records.sites import Assessment, ForkEvent, read_assessment, read_event

INTERFACE = 6


class State(NamedTuple):
    enabled: bool
    mode: str
    out: str | None
    run: str | None
    verbose: bool
    interposed: bool  # whether the wrappers are in place


class Watch(NamedTuple):
    watch: bool
    stall_after: float
    kill_on_stall: bool


class Shim:
    def __init__(self, library: ctypes.PyDLL) -> None:
        self._library = library

    def _call_for_json(self, name: str, *arguments: int) -> list[dict[str, Any]]:
        function: Callable[..., int] = getattr(self._library, name)
        size = 1 << 16
        while True:
            buffer = ctypes.create_string_buffer(size)
            needed = function(*arguments, buffer, ctypes.c_size_t(size))
            if needed <= size:
                return [loads(line) for line in buffer.value.splitlines()]
            size = needed * 2

    def state(self) -> State:
        settings = self._call_for_json("forkguard_settings")[0]
        return State(*(settings[name] for name in State._fields))

    def configure(self, state: State) -> None:
        texts = [os.fsencode(text or "") for text in (state.mode, state.out, state.run)]
        self._library.forkguard_configure(state.enabled, *texts, state.verbose)

    def watching(self) -> Watch:
        now = self._call_for_json("forkguard_settings")[0]
        return Watch(now["watch"], now["stall_after_ms"] / 1000, now["kill_on_stall"])

    def watch(self, wanted: Watch) -> None:
        milliseconds = ctypes.c_int64(round(wanted.stall_after * 1000))
        self._library.forkguard_watch(wanted.watch, milliseconds, wanted.kill_on_stall)

    def signal_deadlocks(self, number: int) -> None:
        """Have the watchdog send this signal to the main thread after a deadlock. 0 stops that."""
        self._library.forkguard_signal_deadlocks(number)

    def expect_wait(self, change: int) -> None:
        self._library.forkguard_expect_wait(change)

    def adopt_worker(self, pid: int) -> None:
        """Make the watchdog treat a worker of the fork server as this process's child."""
        self._library.forkguard_adopt_worker(pid)

    def assume(self, profile: str) -> None:
        self._library.forkguard_assume(profile.encode())

    def begin_hazard(self, cause: str) -> None:
        self._library.forkguard_begin_hazard(cause.encode())

    def check(self) -> Assessment:
        return read_assessment(self._call_for_json("forkguard_check")[0])

    def events(self, only_site: int = 0) -> list[ForkEvent]:
        records = self._call_for_json("forkguard_sites", only_site)
        return [
            read_event(site)._replace(count=counter["count"])
            for site, counter in zip(records[::2], records[1::2])
        ]

    def flush(self) -> int:
        """Write the pending counts. Return a number that changes with state() and the records."""
        return int(self._library.forkguard_flush())

    def needs_efa_fork_safe(self) -> bool:
        """Whether fix mode should set FI_EFA_FORK_SAFE on this host."""
        return bool(self._library.forkguard_needs_efa_fork_safe())

    def note_efa_fork_safe(self) -> None:
        self._library.forkguard_note_efa_fork_safe()

    def spawn(self, request: ctypes.Structure) -> int:
        """Return the child's pid, or minus the errno."""
        return int(self._library.forkguard_spawn(ctypes.byref(request)))

    def note_served(self) -> None:
        """Record that the fork server started a worker that this thread would have forked."""
        self._library.forkguard_note_served()

    def say(self, line: str) -> None:
        """Print one line on the job's standard error, prefixed with the rank."""
        self._library.forkguard_say(line.encode("utf-8", "backslashreplace"))

    def allow(self, change: int) -> None:
        self._library.forkguard_allow(change)


def _find_loaded() -> ctypes.PyDLL | None:
    process = ctypes.PyDLL(None)
    return process if hasattr(process, "forkguard_interface") else None


@functools.lru_cache(maxsize=None)
def load() -> Shim:
    """Return the shim that is already in this process, or else load this package's."""
    library = _find_loaded()
    if library is None:
        path = os.path.join(installation.package_directory() or "", installation.SHIM_NAME)
        try:
            # Global, so that later libraries and other copies of this package find it.
            library = ctypes.PyDLL(path, mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise ForkguardError(f"its shim cannot be loaded: {error}") from None
    if library.forkguard_interface() != INTERFACE:
        raise ForkguardError("this process holds the shim of another release of forkguard")
    return Shim(library)


def loaded() -> Shim | None:
    return load() if _find_loaded() else None
