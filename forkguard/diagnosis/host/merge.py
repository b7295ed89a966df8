"""Merges the hosts that are alike, so that the odd one stands out."""

from __future__ import annotations

from typing import Hashable, Sequence

from forkguard._util.text import ranks_phrase
from forkguard.diagnosis.host import judge
from forkguard.diagnosis.host.exchange import Gathered
from forkguard.diagnosis.host.model import Diagnosis, Examination, Group, Member, worst
from forkguard.diagnosis.model import Finding


def _likeness(examination: Examination) -> Hashable:
    """Device names, amounts of memory and quoted output differ between hosts that are alike."""
    machine = examination.machine
    return (
        machine.kernel,
        machine.has_huge_pages,
        tuple(sorted((device.driver or "", device.is_usable) for device in machine.devices)),
        examination.python,
        tuple(sorted(examination.environment.items())),
        tuple(
            (trial.library.path, trial.version, trial.foreseen, trial.outcome, trial.copy_on_fork)
            for trial in examination.trials
        ),
        examination.cure,
        examination.has_nccl,
    )


def _group(members: Sequence[Member], examination: Examination) -> Group:
    return Group(
        hosts=tuple(dict.fromkeys(member.host for member in members)),
        ranks=tuple(member.rank for member in members if member.rank is not None),
        examination=examination,
        verdict=worst(judge.verdicts(examination.trials)),
        notes=tuple(judge.notes(examination)),
    )


def _findings(groups: Sequence[Group]) -> list[tuple[Finding, tuple[str, ...]]]:
    sharing: dict[Finding, list[Group]] = {}
    for group in groups:
        for finding in judge.findings(group.examination.trials):
            sharing.setdefault(finding, []).append(group)
    merged = []
    for finding, affected in sharing.items():
        hosts = tuple(dict.fromkeys(host for group in affected for host in group.hosts))
        ranks = tuple(sorted(rank for group in affected for rank in group.ranks))
        merged.append((finding._replace(ranks=ranks, total=len(hosts)), hosts))
    return sorted(merged, key=lambda pair: pair[0].severity != "error")


def merge(gathered: Gathered) -> Diagnosis:
    alike: dict[Hashable, tuple[list[Member], Examination]] = {}
    for member, examination in gathered.examinations:
        alike.setdefault(_likeness(examination), ([], examination))[0].append(member)
    groups = [_group(*entry) for entry in alike.values()]
    groups.sort(key=lambda group: (-len(group.hosts), -len(group.ranks)))

    seen = {rank for group in groups for rank in group.ranks}
    missing = tuple(rank for rank in range(gathered.world_size or 0) if rank not in seen)
    cause = gathered.obstacle or "they came late, or the state directory is not shared"
    notes = [f"No answer from {ranks_phrase(missing)} ({cause}): look for a report of their own."]
    return Diagnosis(
        verdict=worst(group.verdict for group in groups),
        groups=tuple(groups),
        findings=tuple(_findings(groups)),
        missing_ranks=missing,
        notes=tuple(notes if missing else ()),
    )
