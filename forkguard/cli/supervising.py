"""`forkguard run` outside a launcher: waits for the job, summarises it, and exits as it did."""

from __future__ import annotations

import contextlib
import os
import signal
from importlib import import_module
from typing import TYPE_CHECKING, Callable, NoReturn

from forkguard.cli import job_record
from forkguard.cli.common import say
from forkguard.cli.deadlock_monitor import LOOK_SECONDS, DeadlockMonitor
from forkguard.config.settings import Settings
from forkguard.errors import CommandError
from forkguard.launch import command as commands
from forkguard.launch import supervisor
from forkguard.records import runs
from forkguard.records.runs import names

if TYPE_CHECKING:
    from forkguard.cli.on_finding import Dispatcher

_PASSED, _LEVEL_REACHED, _FAILED = range(3)
_HOOK_POLL_SECONDS = 0.5

# A job that dies of one of these was stopped on purpose, so no message is printed.
_QUIET_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)


def _has_fail_level(settings: Settings) -> bool:
    return settings.fail_on not in (None, "never")


def _say_no_summary(run: runs.Run, cause: str) -> None:
    say(f"the job has ended, but there is no summary: {cause}. Its records are in {run.directory}")


def _summarise_and_check(
    run: runs.Run,
    settings: Settings,
    result: supervisor.Ending,
    printed_titles: set[str],
    earlier: set[str],
) -> bool:
    """Print the summary. Return False if --fail-on was reached, or could not be checked."""

    def summarise() -> int:
        try:
            job_record.write(run, result)
            runs.end(run)
            if settings.on_finding:
                from forkguard.cli.on_finding import tell_of_new_findings

                tell_of_new_findings(run, settings, stalls=None)
            if settings.quiet and not _has_fail_level(settings):
                return _PASSED
            from forkguard.cli import summary

            is_level_reached = summary.summarise(run, settings, result, printed_titles, earlier)
            return _LEVEL_REACHED if is_level_reached else _PASSED
        except Exception as error:
            _say_no_summary(run, f"{type(error).__name__}: {error}")
            return _FAILED

    try:
        outcome = supervisor.call_in_child(summarise)
    except OSError:  # The fork failed: the job may have used up the processes or the memory.
        outcome = supervisor.Ending(summarise())
    if outcome.fatal_signal:
        _say_no_summary(run, "it was interrupted or killed")
    return outcome.status == _PASSED or not _has_fail_level(settings)


def _report_fatal_signal(result: supervisor.Ending) -> None:
    """Print what a shell would have. We dump no core, and cannot always die of the signal."""
    is_unreported = not supervisor.can_die_of_signal() and result.fatal_signal not in _QUIET_SIGNALS
    if result.fatal_signal and (result.has_core or is_unreported):
        core = " (core dumped)" if result.has_core else ""
        description = signal.strsignal(result.fatal_signal)
        say(f"the job died of signal {result.fatal_signal}: {description}{core}")


def _supervise(
    exec_job: Callable[[], int],
    environment: dict[str, str],
    settings: Settings,
    run: runs.Run,
    hook: Dispatcher | None,
) -> tuple[supervisor.Ending, set[str]]:
    """Return how the job ended, and the titles of the findings that were printed."""
    request_hook: Callable[..., None] = hook.request if hook else lambda *_: None
    deadlocks = DeadlockMonitor(settings, run, request_hook)

    def poll(job: int) -> None:
        deadlocks.poll(job)
        if hook:
            hook.poll()

    if not settings.stall_after:
        return supervisor.supervise(
            exec_job, poll, _HOOK_POLL_SECONDS if hook else LOOK_SECONDS
        ), set()
    from forkguard.cli import stall_monitor

    return stall_monitor.supervise(exec_job, environment, settings, run, poll, request_hook)


def _earlier_files(run: runs.Run) -> set[str]:
    """In a run that `env` began, another command's findings must not fail this one."""
    with contextlib.suppress(OSError):
        if run.id == runs.inherited_id():
            listed = names.of_run(run.directory, run.id, run.joined)
            # This process may have noted that its command cannot be guarded.
            return {name.text for name in listed if name.time and name.pid != os.getpid()}
    return set()


def run_job(
    command: commands.Command, environment: dict[str, str], settings: Settings, run: runs.Run
) -> NoReturn:
    def exec_job() -> int:
        try:
            commands.execute(command, environment)
        except CommandError as error:
            say(str(error))
            return error.status

    if _has_fail_level(settings):
        for name in ("cli.summary", "records.ends"):  # The job may uninstall forkguard.
            import_module(f"forkguard.{name}")
    earlier, hook = _earlier_files(run), None
    if settings.on_finding:
        from forkguard.cli.on_finding import Dispatcher

        hook = Dispatcher(settings, run)
    with hook.serving() if hook else contextlib.nullcontext():
        result, printed_titles = _supervise(exec_job, environment, settings, run, hook)
    _report_fatal_signal(result)
    has_passed = _summarise_and_check(run, settings, result, printed_titles, earlier)
    supervisor.exit_as(result._replace(status=result.status or int(not has_passed)))
