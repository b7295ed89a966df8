"""Runs the command of --on-finding once: apart from the job, and for a limited time."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from typing import NamedTuple

from forkguard._util.launchers import WITH_RANK
from forkguard._util.text import signal_name
from forkguard.config import hook
from forkguard.launch import environment as environments

LIMIT_SECONDS = 10  # csrc/output/on_finding.c and csrc/stalls/detector.c wait a little longer.
_MOST_OUTPUT = 1 << 16
_MPI_PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_", "OMPI_MCA_ess", "OMPI_MCA_orte_")


class Result(NamedTuple):
    output: str
    failure: str | None = None  # completes "the command ..."
    has_timed_out: bool = False


def _environment() -> dict[str, str]:
    """With a rank's variables it could join the job, and with the hook it could start itself."""
    dropped = {"LD_PRELOAD", hook.VARIABLE, *(launcher.rank for launcher in WITH_RANK)}
    variables = environments.original_environment().items()
    kept = {n: text for n, text in variables if not (n in dropped or n.startswith(_MPI_PREFIXES))}
    return {**kept, "FORKGUARD_ON_FINDING": hook.OFF}


def _reset_signals() -> None:
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _exchange(process: subprocess.Popen[bytes], data: bytes, output: bytearray) -> bool:
    """Return whether it exited in time. communicate() would keep all that a runaway command prints,
    and wait for what the command has left in the background."""
    assert process.stdin and process.stdout
    deadline, pending = time.monotonic() + LIMIT_SECONDS, memoryview(data)
    for pipe in (process.stdin, process.stdout):
        os.set_blocking(pipe.fileno(), False)
    while time.monotonic() < deadline:
        has_exited = process.poll() is not None
        with contextlib.suppress(BlockingIOError, BrokenPipeError):  # It need not read the finding.
            pending = pending and pending[os.write(process.stdin.fileno(), pending) :]
        if not pending:
            process.stdin.close()
        with contextlib.suppress(BlockingIOError):
            output += os.read(process.stdout.fileno(), _MOST_OUTPUT)[: _MOST_OUTPUT - len(output)]
        if has_exited:
            return True
        time.sleep(0.01)
    return False


def run(chosen: hook.Hook, finding: str) -> Result:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The job may ignore it, which loses the status.
    try:
        process = subprocess.Popen(
            ["/bin/sh", "-c", chosen.command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=chosen.directory,
            env=_environment(),
            start_new_session=True,
            preexec_fn=_reset_signals,
        )
    except OSError as error:
        return Result("", f"could not be started: {error}")
    output = bytearray()
    has_timed_out = not _exchange(process, finding.encode(), output)
    if has_timed_out:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(1)
    text, status = output.decode(errors="replace"), process.returncode
    if has_timed_out:
        return Result(text, f"did not finish in {LIMIT_SECONDS} s, and was killed", True)
    if status < 0:
        return Result(text, f"was killed by {signal_name(-status)}")
    return Result(text, f"exited with status {status}" if status else None)
