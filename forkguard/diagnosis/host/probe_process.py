"""Runs functions in isolated child processes that may crash or hang, and cleans up after them."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import shutil
import signal
import tempfile
import time
from typing import AbstractSet, Any, Callable, Mapping, NamedTuple, NoReturn, Sequence

from forkguard._util.files import list_directory
from forkguard._util.text import signal_name

# Passes its keyword arguments to the parent at once, so that a later crash does not lose them.
Send = Callable[..., None]
Work = Callable[[Send], None]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_KEPT_OUTPUT = 1 << 16
_SECONDS_TO_DIE = 1.0


class ProcessResult(NamedTuple):
    facts: dict[str, Any]
    output: str
    status: int | None  # negative for a signal; None after a timeout
    timeout: float

    def describe(self) -> str:
        if self.status is None:
            return f"did not answer in {self.timeout:g} s"
        if self.status >= 0:
            return f"exited with status {self.status}"
        return f"was killed by {signal_name(-self.status)}"


def _read_tail(path: str) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _KEPT_OUTPUT))
            return file.read(_KEPT_OUTPUT).decode(errors="surrogateescape")
    except OSError:
        return ""


def _isolate_descriptors(output: str) -> None:
    """Redirect the standard streams and close the rest: MPI could use one to join the real job."""
    source = os.open(os.devnull, os.O_RDONLY)
    os.dup2(source, 0)
    sink = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(sink, 1)
    os.dup2(sink, 2)
    highest = max(map(int, list_directory("/proc/self/fd")), default=1023)
    os.closerange(3, highest + 1)


class _ProbeProcess:
    """A plain fork, to save Python's start-up. doctor has no threads and loads no fabric itself."""

    def __init__(self, work: Work, environment: Mapping[str, str], timeout: float) -> None:
        self._directory = tempfile.mkdtemp(prefix="forkguard-")
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self._pid = 0
        try:
            self._pid = os.fork()
        except OSError:
            self.close()
            raise
        if self._pid == 0:
            self._child_main(work, environment)

    def _send(self, **facts: object) -> None:
        with open(f"{self._directory}/facts", "a") as file:
            file.write(json.dumps(facts) + "\n")

    def _child_main(self, work: Work, environment: Mapping[str, str]) -> NoReturn:
        try:
            os.setsid()
            for number in (*_STOP_SIGNALS, signal.SIGALRM):
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            signal.alarm(int(self._timeout) + 2)  # Ends a hung child if doctor itself is killed.
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            _isolate_descriptors(f"{self._directory}/output")
            for name in set(os.environ) - set(environment) - {""}:
                del os.environ[name]
            changed = {**environment, "TMPDIR": self._directory}.items() - os.environ.items()
            os.environ.update(changed)
            work(self._send)
            os._exit(0)
        except Exception as error:
            self._send(error=getattr(error, "strerror", None) or str(error) or repr(error))
        finally:
            os._exit(1)

    def _wait_until(self, deadline: float, stops: AbstractSet[int] = frozenset()) -> int | None:
        """Do not reap the child: its pid must not be reused before close() kills its group."""
        while True:
            state = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if state:
                return state.si_status if state.si_code == os.CLD_EXITED else -state.si_status
            if time.monotonic() > deadline or stops & signal.sigpending():
                return None
            time.sleep(0.002)

    def wait(self, stops: AbstractSet[int]) -> ProcessResult:
        status = self._wait_until(self._deadline, stops)
        facts: dict[str, Any] = {}
        for line in _read_tail(f"{self._directory}/facts").splitlines():
            with contextlib.suppress(ValueError):
                facts.update(json.loads(line))
        output = _read_tail(f"{self._directory}/output")
        self.close()
        return ProcessResult(
            facts, output, None if status == -signal.SIGALRM else status, self._timeout
        )

    def close(self) -> None:
        if self._pid:
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(OSError):
                    kill(self._pid, signal.SIGKILL)
            # A process that is stuck in a driver survives SIGKILL, so do not wait for long.
            self._wait_until(time.monotonic() + _SECONDS_TO_DIE)
            pid, self._pid = self._pid, 0
            os.waitpid(pid, os.WNOHANG)
        shutil.rmtree(self._directory, ignore_errors=True)


def run_in_children(
    works: Sequence[Work], environment: Mapping[str, str], timeout: float
) -> list[ProcessResult]:
    """Run them side by side. A signal that stops doctor ends the wait, but is blocked until all is
    cleaned up: its handler raises, and could do so between a fork and the `with` that follows."""
    stops = {number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN}
    with contextlib.ExitStack() as stack:
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked_before)
        starts = (_ProbeProcess(work, environment, timeout) for work in works)
        running = [stack.enter_context(contextlib.closing(start)) for start in starts]
        return [process.wait(stops - blocked_before) for process in running]
