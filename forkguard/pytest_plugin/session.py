"""Guards pytest's process and all that it starts, for the length of one session."""

from __future__ import annotations

import argparse
import contextlib
import os
from typing import Iterator, Mapping

import pytest

from forkguard import installation
from forkguard._job import api
from forkguard._util.text import printable
from forkguard.config import hook, profiles
from forkguard.config.settings import Settings
from forkguard.diagnosis import baseline
from forkguard.errors import ForkguardError
from forkguard.launch import environment
from forkguard.pytest_plugin import SESSION_PLUGIN, options, pytest_forks
from forkguard.pytest_plugin.deadlocks import DeadlockStopper
from forkguard.pytest_plugin.plugin import SessionPlugin
from forkguard.pytest_plugin.rank_sync import RankSync
from forkguard.pytest_plugin.session_records import SessionRecords
from forkguard.records import runs

_TAG = "FORKGUARD_TAG"  # The shim copies it into each process's first record.


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _guard_children(chosen: Settings, run: runs.Run, tag: str) -> set[str]:
    """Return the names of the variables that changed."""
    wanted = {**environment.guarded(dict(os.environ), chosen, run), _TAG: tag}
    if "FORKGUARD_LINEAGE" in os.environ:  # An outer `forkguard run` finds our rank by it.
        wanted["FORKGUARD_LINEAGE"] = os.environ["FORKGUARD_LINEAGE"]
    changes = {name: wanted.get(name) for name, _ in wanted.items() ^ os.environ.items()}
    _set_variables(changes)
    return set(changes)


@contextlib.contextmanager
def _guarding(chosen: Settings) -> Iterator[SessionPlugin]:
    obstacle = installation.obstacle()
    if obstacle:
        raise ForkguardError(f"forkguard cannot guard anything here: {obstacle}")
    from forkguard._job.shim import load

    if chosen.baseline:
        baseline.read(chosen.baseline)  # Report a bad file before the tests run.
    shim = load()
    outer_state, outer_variables = shim.state(), dict(os.environ)
    api.install(chosen.mode, chosen.out, assume=chosen.assume or "off")
    state = shim.state()
    changed = {"FORKGUARD_RUN", hook.VARIABLE}
    try:
        if not state.enabled:
            raise ForkguardError("forkguard cannot guard this process: its shim is switched off")
        run = runs.locate(state.run or "", state.out)
        obstacle = runs.begin(run)
        if obstacle:
            raise ForkguardError(f"forkguard cannot keep records in {run.directory}: {obstacle}")
        tag = f"{os.environ.get(_TAG, '')}/{os.urandom(4).hex()}"
        changed |= _guard_children(chosen, run, tag)
        plugin = SessionPlugin(chosen, SessionRecords(shim, run, tag), RankSync(run))
        stopper = DeadlockStopper(plugin.failing_trips)
        with contextlib.closing(plugin), stopper.watching(shim):
            yield plugin
    finally:
        _set_variables({name: outer_variables.get(name) for name in changed})
        if not outer_state.enabled:
            api.uninstall()
        shim.configure(outer_state)  # A later pytest.main() is a run of its own.
        shim.assume(outer_variables.get(profiles.VARIABLE, ""))


def start(config: pytest.Config, flags: argparse.Namespace) -> None:
    cleanup = contextlib.ExitStack()
    config.add_cleanup(cleanup.close)
    try:
        chosen = options.choose(config, flags)
        if not chosen:
            return
        assumes_from_start = options.assumes_from_start(config, flags, chosen.assume)
        pytest_forks.prime_platform_cache(has_junit_report=bool(getattr(flags, "xmlpath", None)))
        plugin = cleanup.enter_context(_guarding(chosen))
        config.pluginmanager.register(plugin, SESSION_PLUGIN)
        if chosen.assume:
            config.pluginmanager.register(pytest_forks.XdistStartup())
        if assumes_from_start:
            from forkguard._job.shim import load

            load().begin_hazard("the start of pytest")
    except ForkguardError as error:
        raise pytest.UsageError(printable(str(error))) from None
