"""Turns probes into verdicts, findings and notes.

The verdict is the shim's prediction, unless the real fork contradicted it.
"""

from __future__ import annotations

import os
from typing import Iterable, Iterator, Mapping, Sequence

from forkguard.catalogue import PROBLEMS, Advice, advise, variables
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.host.model import VERDICTS, HostCheck, Library, Machine, Probe, worst
from forkguard.diagnosis.model import ERROR_VERDICTS, Finding

# Advice that depends on these would describe the probe process, not the user's job.
_PROBE_CONDITIONS = {"installed", "known-load-line", "fix-mode", "spawn-mode"}
_PROBE_VALUES = {"loaded_at", "started_at", "installed_at"}

# The catalogue's titles describe harm that is certain. These are for the other verdicts.
_UNCERTAIN_TITLES = {
    ("efa-fork-abort", "unknown"): "cannot tell whether a fork will abort the job",
    ("fork-corrupts-memory", "unknown"): "cannot tell whether a fork endangers registered memory",
    ("child-segfault", "unknown"): "cannot tell whether the child of a fork may crash",
    ("child-segfault", "child-may-crash"): "the child of a fork may crash",
}


def verdict_of(probe: Probe) -> str | None:
    """Return None if the probe did not try a fork."""
    if probe.outcome == "not-tried":
        return None
    if probe.outcome == "aborted":
        return "will-abort"
    if probe.outcome in ("failed", "no-memory") or probe.predicted in (None, "will-abort"):
        return "unknown"
    at_least = "child-may-crash" if probe.outcome == "child-segfault" else "safe"
    return worst([at_least, probe.predicted or "unknown"])


def not_safe(probes: Iterable[Probe]) -> list[Probe]:
    """Return the probes that count against the host."""
    return [one for one in probes if one.is_counted and verdict_of(one) not in (None, "safe")]


def overall(probes: Iterable[Probe]) -> str:
    return worst(filter(None, map(verdict_of, not_safe(probes))))


def is_proved(probe: Probe) -> bool:
    """Whether the real fork confirmed the verdict. It cannot confirm that data stays intact."""
    shown = {"aborted": "will-abort", "child-segfault": "child-may-crash", "returned": "safe"}
    verdict = verdict_of(probe)
    may_hide_stale_data = verdict == "safe" and probe.copy_on_fork_reported is not None
    return verdict is not None and shown.get(probe.outcome) == verdict and not may_hide_stale_data


def basis(probe: Probe) -> str:
    """Describe the evidence for the verdict: what was observed, and what was only inferred."""
    if probe.outcome in ("failed", "not-tried"):
        return probe.detail or ""
    if probe.outcome == "aborted":
        return "a real fork aborted the process"
    if probe.outcome == "no-memory":
        return "a real fork failed with ENOMEM"
    if probe.outcome == "child-segfault":
        has_buffer = probe.library.name == "libibverbs"
        return "the child of a real fork died by SIGSEGV" + (" on a registered page" * has_buffer)
    if probe.library.name == "device":
        return (
            "the verdict is inferred from the kernel and the variables, with no buffer registered"
        )
    inferred = {
        "safe": "" if is_proved(probe) else "; intact data is inferred from the kernel, not seen",
        "unsafe": "; stale data is inferred from the kernel, not seen",
        "child-may-crash": "; the crash is inferred from the pages that children do not inherit",
        "will-abort": ", though libfabric's handler was expected to abort it",
    }
    return "a real fork succeeded" + inferred.get(
        probe.predicted or "", ", but that does not rule out harm"
    )


def _display_name(probe: Probe) -> str:
    name = probe.library.name
    if name == "mpi":
        return probe.version or "MPI"
    if probe.opens_device:
        case = " on a huge page" if probe.with_huge_page else ""
        return (probe.library.path if name == "device" else name) + case
    return f"{name} {probe.version}" if probe.version else name


def _is_unused(libfabric: Library, probes: Sequence[Probe], environment: Mapping[str, str]) -> bool:
    """Whether only MPI seems to use this libfabric, and MPI leaves its fork handler unarmed."""
    mpi = next((probe for probe in probes if probe.library.name == "mpi"), None)
    has_nccl_plugin = any(probe.library.name == "nccl-plugin" for probe in probes)
    if has_nccl_plugin or not mpi or mpi.outcome != "returned":
        return False
    if ("libfabric", os.path.realpath(libfabric.path)) in mpi.loaded and mpi.predicted != "safe":
        return False
    # If the user installed a copy, the job presumably uses it, unless Open MPI is told not to.
    is_disabled = mpi.is_open_mpi and variables.shuts_out_libfabric(environment)
    return libfabric.source == "system" or (is_disabled and libfabric.source != "wheel")


def mark_counted(
    probes: Sequence[Probe], machine: Machine, environment: Mapping[str, str]
) -> tuple[Probe, ...]:
    """Leave out of the host's verdict the probes of libraries that the job will not start."""

    def is_counted(probe: Probe) -> bool:
        if probe.library.name == "nccl-plugin":
            return False
        if probe.library.name != "libfabric" or probe.outcome != "aborted" or machine.has_efa:
            return True
        return not _is_unused(probe.library, probes, environment)

    return tuple(probe._replace(is_counted=is_counted(probe)) for probe in probes)


def problem_of(probe: Probe) -> str:
    verdict = verdict_of(probe)
    if probe.outcome == "no-memory":
        return "fork-enomem"
    if verdict == "will-abort":
        return "efa-fork-abort"
    if verdict == "child-may-crash":
        return "child-segfault"
    if verdict == probe.predicted and probe.problem:
        return probe.problem
    return "fork-corrupts-memory" if probe.opens_device else "efa-fork-abort"


def _advice(problem: str, probe: Probe) -> Advice:
    if verdict_of(probe) != probe.predicted and problem != "fork-enomem":
        return Advice("", (), (), (), ())  # The shim's reasons are for a different verdict.
    values = {name: value for name, value in probe.values.items() if name not in _PROBE_VALUES}
    return advise(problem, set(probe.conditions) - _PROBE_CONDITIONS, values)


def _finding(problem: str, verdict: str, probes: Sequence[Probe]) -> Finding:
    advices = [_advice(problem, probe) for probe in probes]
    seen = [f"With {_display_name(probe)}, {basis(probe)}." for probe in probes]
    why = tuple(dict.fromkeys([*(line for advice in advices for line in advice.why), *seen]))
    heading = _UNCERTAIN_TITLES.get((problem, verdict), PROBLEMS[problem].title)
    severity = "error" if verdict in ERROR_VERDICTS else "warning"
    return Finding(problem, severity, heading, advices[0]._replace(headline=heading, why=why))


def findings(probes: Iterable[Probe]) -> list[Finding]:
    groups = group_by(not_safe(probes), lambda probe: (problem_of(probe), overall([probe])))
    worst_first = sorted(groups, key=lambda key: -VERDICTS.index(key[1]))
    return [_finding(*key, groups[key]) for key in worst_first]


def copy_on_fork(probes: Iterable[Probe]) -> bool | None:
    """Return the first known answer. Only a probe that opened a device has one."""
    return next((probe.copy_on_fork for probe in probes if probe.copy_on_fork is not None), None)


def is_copy_on_fork_reported(probes: Iterable[Probe]) -> bool:
    return any(probe.copy_on_fork_reported for probe in probes)


def may_lack_copy_on_fork(probes: Sequence[Probe]) -> bool:
    is_asked = any(probe.copy_on_fork_reported is not None for probe in probes)
    return is_asked and not copy_on_fork(probes)


def is_copy_on_fork_unknown(probes: Sequence[Probe]) -> bool:
    return may_lack_copy_on_fork(probes) and copy_on_fork(probes) is None


def _is_fork_support_ignored(probes: Sequence[Probe]) -> bool:
    """From rdma-core 51, ibv_fork_init does nothing if the kernel reports copy-on-fork."""
    versions = [probe.version for probe in probes if probe.library.name == "libibverbs"]
    is_new = all(version and float(version) >= 51 for version in versions)
    return is_new and is_copy_on_fork_reported(probes)


def notes(check: HostCheck) -> Iterator[str]:
    """Yield what the verdict does not cover."""
    machine, probes = check.machine, check.probes
    names = {probe.library.name for probe in probes}
    for probe in probes:
        if not probe.is_counted and probe.outcome == "aborted":
            yield (
                f"MPI does not start {_display_name(probe)} here. "
                "A program that starts it by itself still aborts at a fork."
            )
    if "nccl-plugin" in names:
        yield "NCCL's plugin may set a fork-safe variable inside the job, which doctor cannot see."
    if check.has_nccl and not _is_fork_support_ignored(probes):
        yield (
            "NCCL turns verbs fork support on inside the job. A child may then crash on memory "
            "that another library has registered. A kernel with copy-on-fork, with rdma-core 51 "
            "or newer, prevents that."
        )
    changes = check.cure.changes if check.cure else ()
    unforwarded = [name for name, value in changes if value and not name.startswith("OMPI_")]
    if unforwarded and any(probe.is_open_mpi for probe in probes):
        flags = " ".join(f"-x {name}" for name in unforwarded)
        yield f"Over ssh, Open MPI's mpirun needs {flags} to pass that on to the other hosts."
    if not machine.has_rdma and machine.devices:
        yield "The RDMA devices have no node in /dev here, so a job cannot use them."
    elif not machine.has_rdma:
        yield "This host has no RDMA device. The verdict does not apply to hosts that have one."
    elif not any(probe.library.name == "libibverbs" and probe.started for probe in probes):
        yield "No buffer was registered with a device, so a fork's effect on one was not tested."
    if may_lack_copy_on_fork(probes) and overall(probes) == "safe":
        lacks = "may have" if is_copy_on_fork_unknown(probes) else "has"
        yield (
            f"This kernel {lacks} no copy-on-fork, so a fork can corrupt registered huge pages. "
            "None are reserved now."
        )
