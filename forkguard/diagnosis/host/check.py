"""Examines this host: runs the trials, and repeats them to prove a cure."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Iterator, Mapping, Sequence

from forkguard.catalogue import variables
from forkguard.diagnosis.host import environment as environments
from forkguard.diagnosis.host import interpreter, judge, libraries, machine, trial
from forkguard.diagnosis.host.model import (
    VERDICTS,
    Cure,
    Examination,
    Library,
    Machine,
    Trial,
    worst,
)

_TRIALS_AT_ONCE = 8


class _Examiner:
    def __init__(self, host: Machine, found: Sequence[Library], seconds: float) -> None:
        self._host, self._found, self._seconds = host, found, seconds

    def _run(self, plans: Sequence[Trial], environment: Mapping[str, str]) -> Iterator[Trial]:
        for first in range(0, len(plans), _TRIALS_AT_ONCE):
            with contextlib.ExitStack() as running:
                started = []
                for plan in plans[first : first + _TRIALS_AT_ONCE]:
                    process = trial.start(plan, environment, self._seconds)
                    running.callback(process.close)
                    started.append((plan, process))
                ended = [(plan, process.wait()) for plan, process in started]
            yield from (trial.conclude(plan, ending, self._seconds) for plan, ending in ended)

    def _try(self, found: Sequence[Library], environment: Mapping[str, str]) -> list[Trial]:
        idle = [item for item in found if item.name == "libibverbs" and not self._host.has_verbs]
        trials = list(self._run([Trial(item) for item in found if item not in idle], environment))
        for library in idle:
            version = libraries.rdma_core_release(library.path)
            trials.append(Trial(library, version=version, detail="there is no device to open"))
        return trials

    def trials(self, environment: Mapping[str, str]) -> tuple[Trial, ...]:
        trials = self._try(self._found, environment)
        brought = [
            Library(name, path, done.library.name)
            for done in trials
            for name, path in done.loaded
            if done.library.name != "libibverbs"
        ]
        trials += self._try(
            libraries.distinct([*self._found, *brought])[len(self._found) :], environment
        )
        nodes = list(self._host.slingshot_nodes[:1])
        if all(done.outcome == "not-tried" for done in trials if done.library.name == "libibverbs"):
            nodes += machine.verbs_nodes()[:1]  # The job may bring a libibverbs of its own.
        trials += self._try([Library("device", node, "device") for node in nodes], environment)
        if self._host.has_huge_pages and judge.may_lack_copy_on_fork(trials):
            working = {
                done.library.name: done.library
                for done in reversed(trials)
                if done.library.name in judge.DEVICE_TRIALS and done.started
            }
            plans = [Trial(library, with_huge_page=True) for library in working.values()]
            trials += self._run(plans, environment)
        return judge.weigh(trials, self._host, environment)


def _release(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "")[:3]))


def _stack(host: Machine, trials: Sequence[Trial]) -> variables.Stack:
    def releases(name: str, vendor: str = "") -> tuple[tuple[int, ...], ...]:
        versions = (done.version or "" for done in trials if done.library.name == name)
        return tuple(_release(version) for version in versions if version.startswith(vendor))

    troubled = [
        done for done in trials if judge.verdicts([done]) not in ([], ["safe"], ["unknown"])
    ]
    return variables.Stack(
        libfabrics=tuple(filter(None, releases("libfabric"))),
        rdma_cores=tuple(filter(None, releases("libibverbs"))),
        open_mpi=next(iter(releases("mpi", "Open MPI")), None),
        has_rdma=host.has_verbs,
        has_efa=host.has_efa,
        has_slingshot=bool(host.slingshot_nodes),
        has_huge_pages=host.has_huge_pages,
        copy_on_fork=judge.copy_on_fork(trials),
        problems=frozenset(map(judge.problem_of, troubled)),
        problems_under_mpi=frozenset(
            judge.problem_of(done) for done in troubled if done.library.name == "mpi"
        ),
        possible_problems=frozenset(
            judge.problem_of(done)
            for done in trials
            if judge.verdicts([done]) not in ([], ["safe"])
        ),
    )


def _gravity(trials: Sequence[Trial]) -> list[int]:
    return sorted(filter(None, map(VERDICTS.index, judge.verdicts(trials))), reverse=True)


def _find_cure(
    examiner: _Examiner, host: Machine, trials: Sequence[Trial], environment: Mapping[str, str]
) -> Cure | None:
    """Keep each remedy that the repeated trials show to help."""
    before = worst(judge.verdicts(trials))
    kept: dict[str, str | None] = {}
    cautions = []
    for remedy in variables.REMEDIES:
        if not remedy.applies(_stack(host, trials)):
            continue
        proposed = environments.changed(environment, remedy.changes(environment))
        if proposed == environment:
            continue
        repeated = examiner.trials(proposed)
        if _gravity(repeated) < _gravity(trials):
            changes = remedy.changes(environment)
            kept.update(
                change for change in changes if environment.get(change.name) != change.value
            )
            cautions += [remedy.caution] if remedy.caution else []
            trials, environment = repeated, proposed

    after = worst(judge.verdicts(trials))
    # To trade an abort for silent corruption, or for doubt, is no cure.
    if after == before or after not in ("safe", "child-may-crash"):
        return None
    return Cure(tuple(variables.Change(*item) for item in kept.items()), after, tuple(cautions))


def examine(python: str | None, seconds: float) -> Examination:
    environment = environments.for_trials(os.environ)
    host = machine.read()
    installation = interpreter.survey(python, environment, seconds)
    examiner = _Examiner(host, libraries.find(installation, environment), seconds)
    trials = examiner.trials(environment)
    return Examination(
        machine=host,
        python=installation.interpreter,
        environment=variables.bearing_on_forks(environment),
        trials=trials,
        remarks=variables.remarks(environment, _stack(host, trials)),
        cure=_find_cure(examiner, host, trials, environment),
        has_nccl=host.has_verbs and libraries.has_nccl(installation, environment),
    )
