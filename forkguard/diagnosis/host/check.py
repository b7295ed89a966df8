"""Checks this host: probes each library, and probes again with other variables to find a cure."""

from __future__ import annotations

import os
import re
from typing import Iterator, Mapping, Sequence

from forkguard.catalogue import variables
from forkguard.diagnosis.host import interpreter, libraries, machine, verdicts
from forkguard.diagnosis.host.environment import for_probes
from forkguard.diagnosis.host.model import VERDICTS, Cure, HostCheck, Library, Machine, Probe
from forkguard.diagnosis.host.probe import run_probes

_PARALLEL_PROBES = 8


class _Prober:
    def __init__(self, host: Machine, found: Sequence[Library], timeout: float) -> None:
        self._host, self._found, self._timeout = host, found, timeout

    def _run(self, plans: Sequence[Probe], environment: Mapping[str, str]) -> Iterator[Probe]:
        for first in range(0, len(plans), _PARALLEL_PROBES):
            batch = plans[first : first + _PARALLEL_PROBES]
            yield from run_probes(batch, environment, self._timeout)

    def _probe(self, found: Sequence[Library], environment: Mapping[str, str]) -> list[Probe]:
        skipped = [one for one in found if one.name == "libibverbs" and not self._host.has_verbs]
        probes = list(self._run([Probe(one) for one in found if one not in skipped], environment))
        for library in skipped:
            version = libraries.rdma_core_release(library.path)
            probes.append(Probe(library, version=version, detail="there is no device to open"))
        return probes

    def probe_all(self, environment: Mapping[str, str]) -> tuple[Probe, ...]:
        probes = self._probe(self._found, environment)
        # MPI or NCCL's plugin may have loaded copies that the search did not find.
        loaded = [
            Library(name, path, probe.library.name)
            for probe in probes
            for name, path in probe.loaded
            if probe.library.name != "libibverbs"
        ]
        new = libraries.distinct([*self._found, *loaded])[len(self._found) :]
        probes += self._probe(new, environment)

        nodes = list(self._host.slingshot_nodes[:1])
        if all(one.outcome == "not-tried" for one in probes if one.library.name == "libibverbs"):
            nodes += machine.verbs_nodes()[:1]  # The job may bring a libibverbs of its own.
        probes += self._probe([Library("device", node, "device") for node in nodes], environment)

        if self._host.has_huge_pages and verdicts.may_lack_copy_on_fork(probes):
            first_working = {
                probe.library.name: probe.library
                for probe in reversed(probes)
                if probe.opens_device and probe.started
            }
            plans = [Probe(library, with_huge_page=True) for library in first_working.values()]
            probes += self._run(plans, environment)
        return verdicts.mark_counted(probes, self._host, environment)


def _release(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "")[:3]))


def _stack(
    host: Machine, probes: Sequence[Probe], environment: Mapping[str, str]
) -> variables.Stack:
    """Summarise the probes for the catalogue's rules about variables."""

    def releases(name: str) -> tuple[tuple[int, ...], ...]:
        found = (_release(probe.version) for probe in probes if probe.library.name == name)
        return tuple(filter(None, found))

    not_safe = verdicts.not_safe(probes)
    harmful = [probe for probe in not_safe if verdicts.verdict_of(probe) != "unknown"]
    return variables.Stack(
        environment,
        libfabrics=releases("libfabric"),
        rdma_cores=releases("libibverbs"),
        open_mpi=next((_release(probe.version) for probe in probes if probe.is_open_mpi), None),
        has_rdma=host.has_verbs,
        has_efa=host.has_efa,
        has_slingshot=bool(host.slingshot_nodes),
        has_huge_pages=host.has_huge_pages,
        copy_on_fork=bool(verdicts.copy_on_fork(probes)),
        problems=frozenset(map(verdicts.problem_of, harmful)),
        problems_under_mpi=frozenset(
            verdicts.problem_of(probe) for probe in harmful if probe.library.name == "mpi"
        ),
        possible_problems=frozenset(map(verdicts.problem_of, not_safe)),
    )


def _severities(probes: Sequence[Probe]) -> list[int]:
    """Return a list that compares lower when the worst verdicts are milder, or fewer."""
    found = filter(None, map(verdicts.verdict_of, verdicts.not_safe(probes)))
    return sorted(map(VERDICTS.index, found), reverse=True)


def _find_cure(
    prober: _Prober, host: Machine, probes: Sequence[Probe], environment: Mapping[str, str]
) -> Cure | None:
    """Apply each remedy in turn, probe again, and keep the remedies that improve the result."""
    before = verdicts.overall(probes)
    kept: dict[str, str | None] = {}
    cautions = []
    for remedy in variables.REMEDIES:
        if not remedy.applies(_stack(host, probes, environment)):
            continue
        changes = [c for c in remedy.changes(environment) if environment.get(c.name) != c.value]
        if not changes:
            continue
        merged = {**environment, **dict(changes)}
        proposed = {name: value for name, value in merged.items() if value is not None}
        repeated = prober.probe_all(proposed)
        if _severities(repeated) < _severities(probes):
            kept.update(changes)
            cautions += [remedy.caution] if remedy.caution else []
            probes, environment = repeated, proposed

    after = verdicts.overall(probes)
    # Turning an abort into silent corruption, or into an unknown verdict, is not a cure.
    if after == before or after not in ("safe", "child-may-crash"):
        return None
    return Cure(tuple(variables.Change(*item) for item in kept.items()), after, tuple(cautions))


def check_host(python: str | None, timeout: float) -> HostCheck:
    environment = for_probes(os.environ)
    host = machine.read()
    installation = interpreter.query(python, environment, timeout)
    prober = _Prober(host, libraries.find(installation, environment), timeout)
    probes = prober.probe_all(environment)
    return HostCheck(
        machine=host,
        python=installation.interpreter,
        environment=variables.affecting_forks(environment),
        probes=probes,
        remarks=variables.remarks(_stack(host, probes, environment)),
        cure=_find_cure(prober, host, probes, environment),
        has_nccl=host.has_verbs and libraries.has_nccl(installation, environment),
    )
