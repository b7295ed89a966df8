"""Terminates a job that this process started, and no other process."""

from __future__ import annotations

import contextlib
import os
import signal
import time

import psutil

from forkguard._util.process_table import ProcessTable, is_running

# Add this to the job's environment. It identifies the job's orphans, which are not our descendants.
JOB_MARKER = {"FORKGUARD_SUPERVISOR": f"{os.getpid()}.{os.urandom(8).hex()}"}

# Each signal, and the seconds to wait after it. In the first stage the ranks write their last dumps
# and exit by themselves. SIGTERM lets a launcher clean up. A second SIGKILL catches late children.
_STAGES = ((None, 4.5), (signal.SIGTERM, 2.0), (signal.SIGKILL, 1.0), (signal.SIGKILL, 1.0))


def _has_marker(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        return JOB_MARKER.items() <= process.environ().items()
    return False


def _job_processes(job: int | None, known: list[psutil.Process]) -> list[psutil.Process]:
    """`known` is the last result: those processes may have lost their parent since."""
    table = ProcessTable()
    roots = {process.pid for process in known if is_running(process)}
    roots |= {pid for pid, process in table.processes.items() if pid == job or _has_marker(process)}
    pids = roots.union(table.descendants(roots))
    return [each for each in table.processes.values() if each.pid in pids and is_running(each)]


def terminate_job(job: int | None, *, are_ranks_exiting: bool) -> None:
    """`job` is the pid of our child, or None once that has been reaped."""
    processes: list[psutil.Process] = []
    for number, timeout in _STAGES[0 if are_ranks_exiting else 1 :]:
        processes = _job_processes(job, processes)
        if not processes:
            return
        for process in processes:
            with contextlib.suppress(psutil.Error):
                if number:
                    process.send_signal(number)
        # Not psutil.wait_procs: it would reap the job, whose status the supervisor needs.
        deadline = time.monotonic() + timeout
        while any(map(is_running, processes)) and time.monotonic() < deadline:
            time.sleep(0.05)
