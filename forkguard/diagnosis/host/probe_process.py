"""Runs a function in a process that may crash or hang, and leaves nothing of it behind."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import shutil
import signal
import tempfile
import time
from typing import Any, Callable, Mapping, NamedTuple, NoReturn

from forkguard._util.text import signal_name

Tell = Callable[..., None]  # Hands facts to the parent at once, so that they outlive a crash.

_KEPT_OUTPUT = 1 << 16
_SECONDS_TO_DIE = 1.0


class Ending(NamedTuple):
    facts: dict[str, Any]
    output: str
    status: int | None  # minus the signal's number; None if its time ran out

    def describe(self, seconds: float) -> str:
        if self.status is None:
            return f"did not answer in {seconds:g} s"
        if self.status >= 0:
            return f"exited with status {self.status}"
        return f"was killed by {signal_name(-self.status)}"


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _KEPT_OUTPUT))
            return file.read(_KEPT_OUTPUT).decode(errors="surrogateescape")
    except OSError:
        return ""


def _keep_only(output: str) -> None:
    """The launcher's descriptors go too: through them a library could reach the user's job."""
    source = os.open(os.devnull, os.O_RDONLY)
    os.dup2(source, 0)
    sink = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(sink, 1)
    os.dup2(sink, 2)
    try:
        highest = max(map(int, os.listdir("/proc/self/fd")))
    except OSError:
        highest = 1023
    os.closerange(3, highest + 1)


class Throwaway:
    """It is forked, to save a start: doctor itself holds no fabric and no thread."""

    def __init__(
        self, work: Callable[[Tell], None], environment: Mapping[str, str], seconds: float
    ) -> None:
        self._directory = tempfile.mkdtemp(prefix="forkguard-")
        self._deadline = time.monotonic() + seconds
        self._pid = 0
        try:
            self._pid = os.fork()
        except OSError:
            self.close()
            raise
        if self._pid == 0:
            self._live(work, environment, seconds)

    def _tell(self, **facts: object) -> None:
        with open(f"{self._directory}/facts", "a") as file:
            file.write(json.dumps(facts) + "\n")

    def _live(
        self, work: Callable[[Tell], None], environment: Mapping[str, str], seconds: float
    ) -> NoReturn:
        try:
            os.setsid()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
                signal.signal(number, signal.SIG_DFL)
            signal.alarm(int(seconds) + 2)  # In case doctor itself is killed.
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            _keep_only(f"{self._directory}/output")
            for name in set(os.environ) - set(environment) - {""}:
                del os.environ[name]
            changed = {**environment, "TMPDIR": self._directory}.items() - os.environ.items()
            os.environ.update(changed)
            work(self._tell)
            os._exit(0)
        except Exception as error:
            self._tell(error=getattr(error, "strerror", None) or str(error) or repr(error))
        finally:
            os._exit(1)

    def _await_end(self, deadline: float) -> int | None:
        """It is not reaped here, so that its id stays ours until its group has been killed."""
        while True:
            state = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if state:
                return state.si_status if state.si_code == os.CLD_EXITED else -state.si_status
            if time.monotonic() > deadline:
                return None
            time.sleep(0.002)

    def wait(self) -> Ending:
        status = self._await_end(self._deadline)
        facts: dict[str, Any] = {}
        for line in _read(f"{self._directory}/facts").splitlines():
            with contextlib.suppress(ValueError):
                facts.update(json.loads(line))
        output = _read(f"{self._directory}/output")
        self.close()
        return Ending(facts, output, None if status == -signal.SIGALRM else status)

    def close(self) -> None:
        if self._pid:
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(OSError):
                    kill(self._pid, signal.SIGKILL)
            # One that is stuck inside a driver cannot die, and must not hold doctor up.
            self._await_end(time.monotonic() + _SECONDS_TO_DIE)
            pid, self._pid = self._pid, 0
            os.waitpid(pid, os.WNOHANG)
        shutil.rmtree(self._directory, ignore_errors=True)
