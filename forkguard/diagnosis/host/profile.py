"""Turns doctor's report into a profile for --assume."""

from __future__ import annotations

from forkguard.config.profiles import Profile
from forkguard.diagnosis.host import verdicts
from forkguard.diagnosis.host.model import DoctorReport


def from_report(report: DoctorReport) -> Profile:
    """Describe the worst host, since a failure on one host ends the whole job."""
    group = next(group for group in report.groups if group.verdict == report.verdict)
    check = group.check
    probes = [probe for probe in check.probes if probe.is_counted]
    probes.sort(key=lambda probe: verdicts.verdict_of(probe) != group.verdict)
    in_advice = (probe.values.get("libfabric", "").partition(" ")[2] for probe in probes)
    started = (probe.version for probe in probes if probe.library.name == "libfabric")
    return Profile(
        name="",
        verdict=group.verdict,
        python=check.python.version,
        libfabric=next(filter(None, (*in_advice, *started)), None),
        open_mpi=any(probe.is_open_mpi for probe in probes),
        rdma_device=check.machine.has_rdma,
        efa=check.machine.has_efa,
        copy_on_fork=bool(verdicts.copy_on_fork(probes))
        and verdicts.is_copy_on_fork_reported(probes),
        copy_on_fork_unknown=verdicts.is_copy_on_fork_unknown(probes),
        slingshot=bool(check.machine.slingshot_nodes),
    )
