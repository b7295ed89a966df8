"""Merges identical hosts into groups, so that a host that differs stands out."""

from __future__ import annotations

from typing import Hashable, Sequence

from forkguard._util.text import ranks_phrase
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.host import verdicts
from forkguard.diagnosis.host.gather import Gathered
from forkguard.diagnosis.host.model import DoctorReport, HostGroup, RankResult, worst
from forkguard.diagnosis.model import Finding


def _group_key(result: RankResult) -> Hashable:
    """Leave out device names, memory sizes and quoted output: they differ on identical hosts."""
    check, machine = result.check, result.check.machine
    return (
        machine.kernel,
        machine.has_huge_pages,
        tuple(sorted((device.driver or "", device.is_usable) for device in machine.devices)),
        check.python,
        tuple(sorted(check.environment.items())),
        tuple(
            (probe.library.path, probe.version, probe.predicted, probe.outcome, probe.copy_on_fork)
            for probe in check.probes
        ),
        check.cure,
        check.has_nccl,
    )


def _host_group(results: Sequence[RankResult]) -> HostGroup:
    check = results[0].check
    return HostGroup(
        hosts=tuple(dict.fromkeys(result.host for result in results)),
        ranks=tuple(result.rank for result in results if result.rank is not None),
        check=check,
        verdict=verdicts.overall(check.probes),
        notes=tuple(verdicts.notes(check)),
    )


def _findings(groups: Sequence[HostGroup]) -> list[tuple[Finding, tuple[str, ...]]]:
    affected_by: dict[Finding, list[HostGroup]] = {}
    for group in groups:
        for finding in verdicts.findings(group.check.probes):
            affected_by.setdefault(finding, []).append(group)
    merged = []
    for finding, affected in affected_by.items():
        hosts = tuple(dict.fromkeys(host for group in affected for host in group.hosts))
        ranks = tuple(sorted(rank for group in affected for rank in group.ranks))
        merged.append((finding._replace(ranks=ranks, total=len(hosts)), hosts))
    return sorted(merged, key=lambda pair: pair[0].severity != "error")


def merge(gathered: Gathered) -> DoctorReport:
    groups = [_host_group(same) for same in group_by(gathered.results, _group_key).values()]
    groups.sort(key=lambda group: (-len(group.hosts), -len(group.ranks)))

    seen = {rank for group in groups for rank in group.ranks}
    missing = tuple(rank for rank in range(gathered.world_size or 0) if rank not in seen)
    cause = gathered.error or "a late start, or a state directory that the hosts do not share"
    note = f"This report lacks {ranks_phrase(missing)} ({cause}). Look for a separate report."
    return DoctorReport(
        verdict=worst(group.verdict for group in groups),
        groups=tuple(groups),
        findings=tuple(_findings(groups)),
        missing_ranks=missing,
        notes=(note,) if missing else (),
    )
