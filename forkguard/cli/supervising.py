"""`forkguard run` outside a launcher: waits for the job, summarises it, and ends as it did."""

from __future__ import annotations

import signal
from importlib import import_module
from typing import NoReturn

from forkguard.cli.common import say
from forkguard.config.settings import Settings
from forkguard.errors import CommandError
from forkguard.launch import command as commands
from forkguard.launch import supervisor
from forkguard.records import runs

_PASSED, _LEVEL_REACHED, _FAILED = range(3)

# These are no news: somebody asked for them.
_QUIET_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)


def _has_gate(chosen: Settings) -> bool:
    return chosen.fail_on not in (None, "never")


def _say_no_summary(run: runs.Run, cause: str) -> None:
    say(f"the job has ended, but there is no summary: {cause}. Its records are in {run.directory}")


def _passes_gate(run: runs.Run, chosen: Settings, has_job_failed: bool, told: set[str]) -> bool:
    """Print the summary. A gate that could not be checked is not passed."""

    def summarise() -> int:
        try:
            runs.end(run)
            if chosen.quiet and not _has_gate(chosen):
                return _PASSED
            from forkguard.cli import summary

            is_level_reached = summary.summarise(run, chosen, has_job_failed, told)
            return _LEVEL_REACHED if is_level_reached else _PASSED
        except Exception as error:
            _say_no_summary(run, f"{type(error).__name__}: {error}")
            return _FAILED

    try:
        outcome = supervisor.call_in_child(summarise)
    except OSError:  # The job may have left no room for another process.
        outcome = supervisor.Ending(summarise())
    if outcome.fatal_signal:
        _say_no_summary(run, "it was interrupted or killed")
    return outcome.status == _PASSED or not _has_gate(chosen)


def _say_how_it_died(ending: supervisor.Ending) -> None:
    """Where no shell will: we dump no core, and cannot always die of the job's signal."""
    is_untold = not supervisor.can_die_of_signal() and ending.fatal_signal not in _QUIET_SIGNALS
    if ending.fatal_signal and (ending.has_core or is_untold):
        core = " (core dumped)" if ending.has_core else ""
        words = signal.strsignal(ending.fatal_signal)
        say(f"the job died of signal {ending.fatal_signal}: {words}{core}")


def run_job(
    command: commands.Command, environment: dict[str, str], chosen: Settings, run: runs.Run
) -> NoReturn:
    def become_job() -> int:
        try:
            commands.execute(command, environment)
        except CommandError as error:
            say(str(error))
            return error.status

    if _has_gate(chosen):
        import_module("forkguard.cli.summary")  # The job may outlive this installation.
    if chosen.stall_after:
        from forkguard.cli import stalling

        ending, told = stalling.supervise(become_job, environment, chosen, run)
    else:
        ending, told = supervisor.supervise(become_job), set()
    _say_how_it_died(ending)
    has_passed = _passes_gate(run, chosen, ending.status != 0, told)
    supervisor.exit_as(ending._replace(status=ending.status or int(not has_passed)))
