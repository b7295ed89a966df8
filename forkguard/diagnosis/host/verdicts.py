"""Turns trials into verdicts and findings. The shim judges; a real fork can only overrule it."""

from __future__ import annotations

import os
from typing import Iterable, Iterator, Mapping, Sequence

from forkguard.catalogue import PROBLEMS, Advice, advise, variables
from forkguard.diagnosis.host.model import VERDICTS, Examination, Machine, Trial, worst
from forkguard.diagnosis.model import Finding

DEVICE_TRIALS = ("libibverbs", "device")

# These describe the trial's own process, not the job.
_OWN_CONDITIONS = {"installed", "known-load-line", "fix-mode", "spawn-mode"}
_OWN_VALUES = {"loaded_at", "started_at", "installed_at"}


def verdict_of(trial: Trial) -> str | None:
    """Return None for a library that gave no occasion to fork."""
    if trial.outcome == "not-tried":
        return None
    if trial.outcome == "aborted":
        return "will-abort"
    if trial.outcome in ("failed", "no-memory") or trial.foreseen in (None, "will-abort"):
        return "unknown"
    at_least = "child-may-crash" if trial.outcome == "child-segfault" else "safe"
    return worst([at_least, trial.foreseen or "unknown"])


def verdicts(trials: Iterable[Trial]) -> list[str]:
    return list(filter(None, (verdict_of(trial) for trial in trials if trial.is_counted)))


def is_proved(trial: Trial) -> bool:
    """Whether the fork itself showed the verdict. Stale data would show only in a transfer."""
    shown = {"aborted": "will-abort", "child-segfault": "child-may-crash", "returned": "safe"}
    verdict = verdict_of(trial)
    is_data_at_stake = verdict == "safe" and trial.copy_on_fork_reported is not None
    return verdict is not None and shown.get(trial.outcome) == verdict and not is_data_at_stake


def basis(trial: Trial) -> str:
    """Say what was seen, and what was only inferred."""
    if trial.outcome in ("failed", "not-tried"):
        return trial.detail or ""
    if trial.outcome == "aborted":
        return "a real fork aborted the process"
    if trial.outcome == "no-memory":
        return "a real fork failed with ENOMEM"
    if trial.outcome == "child-segfault":
        is_ours = trial.library.name == "libibverbs"
        return "the child of a real fork died by SIGSEGV" + (" on a registered page" * is_ours)
    if trial.library.name == "device":
        return (
            "the verdict is inferred from the kernel and the variables, with no buffer registered"
        )
    inferred = {
        "safe": "" if is_proved(trial) else "; intact data is inferred from the kernel, not seen",
        "unsafe": "; stale data is inferred from the kernel, not seen",
        "child-may-crash": "; the crash is inferred from the pages that children do not inherit",
        "will-abort": ", though libfabric's handler was expected to abort it",
    }
    return "a real fork went through" + inferred.get(trial.foreseen or "", ", which proves little")


def title(trial: Trial) -> str:
    name = trial.library.name
    if name == "mpi":
        return trial.version or "MPI"
    if name in DEVICE_TRIALS:
        return (
            trial.library.path if name == "device" else name
        ) + " on a huge page" * trial.with_huge_page
    return f"{name} {trial.version}" if trial.version else name


def _is_left_to_mpi(trial: Trial, trials: Sequence[Trial], environment: Mapping[str, str]) -> bool:
    """Whether nothing suggests that the job would start this libfabric but by way of its MPI."""
    if any(other.library.name == "nccl-plugin" for other in trials):
        return False
    for mpi in (other for other in trials if other.library.name == "mpi"):
        is_kept = ("libfabric", os.path.realpath(trial.library.path)) in mpi.loaded
        if mpi.outcome != "returned" or (is_kept and mpi.foreseen != "safe"):
            return False
        is_shut_out = (mpi.version or "").startswith("Open MPI") and variables.shuts_out_libfabric(
            environment
        )
        # A copy that the user has put in the job's way is presumably there to be used.
        return trial.library.source == "system" or (is_shut_out and trial.library.source != "wheel")
    return False


def weigh(
    trials: Sequence[Trial], machine: Machine, environment: Mapping[str, str]
) -> tuple[Trial, ...]:
    """Set aside the trials that say nothing of the job."""

    def is_counted(trial: Trial) -> bool:
        if trial.library.name == "nccl-plugin":
            return False
        if trial.library.name != "libfabric" or trial.outcome != "aborted" or machine.has_efa:
            return True
        return not _is_left_to_mpi(trial, trials, environment)

    return tuple(trial._replace(is_counted=is_counted(trial)) for trial in trials)


def problem_of(trial: Trial) -> str:
    if trial.outcome == "no-memory":
        return "fork-enomem"
    by_verdict = {"will-abort": "efa-fork-abort", "child-may-crash": "child-segfault"}
    at_stake = "fork-corrupts-memory" if trial.library.name in DEVICE_TRIALS else "efa-fork-abort"
    verdict = verdict_of(trial)
    return (
        by_verdict.get(verdict or "") or (verdict == trial.foreseen and trial.problem) or at_stake
    )


def _advice(problem: str, trial: Trial) -> Advice:
    if verdict_of(trial) != trial.foreseen and problem != "fork-enomem":
        return Advice("", (), (), (), ())  # The shim's reasons are those of another verdict.
    values = {name: value for name, value in trial.values.items() if name not in _OWN_VALUES}
    return advise(problem, set(trial.conditions) - _OWN_CONDITIONS, values)


def _finding(problem: str, verdict: str, trials: Sequence[Trial]) -> Finding:
    advices = [_advice(problem, trial) for trial in trials]
    seen = [f"With {title(trial)}, {basis(trial)}." for trial in trials]
    why = tuple(dict.fromkeys([*(line for advice in advices for line in advice.why), *seen]))
    heading = PROBLEMS[problem].title
    if verdict == "unknown" and problem != "fork-enomem":
        heading = advise(problem, {"undecided"}, {}).headline.replace("this fork", "a fork")
    elif verdict == "child-may-crash":
        heading = advise(problem, (), {}).headline.replace("this fork", "a fork")
    advice = advices[0]._replace(headline=heading, why=why)
    severity = "error" if verdict in ("will-abort", "unsafe") else "warning"
    return Finding(problem, severity, heading, advice)


def findings(trials: Iterable[Trial]) -> list[Finding]:
    alike: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        verdict = verdict_of(trial)
        if trial.is_counted and verdict and verdict != "safe":
            alike.setdefault((problem_of(trial), verdict), []).append(trial)
    worst_first = sorted(alike, key=lambda key: -VERDICTS.index(key[1]))
    return [_finding(problem, verdict, alike[problem, verdict]) for problem, verdict in worst_first]


def copy_on_fork(trials: Iterable[Trial]) -> bool | None:
    """The shim asks the kernel only once a device is open."""
    return next((trial.copy_on_fork for trial in trials if trial.copy_on_fork is not None), None)


def is_copy_on_fork_reported(trials: Iterable[Trial]) -> bool:
    return any(trial.copy_on_fork_reported for trial in trials)


def may_lack_copy_on_fork(trials: Sequence[Trial]) -> bool:
    is_asked = any(trial.copy_on_fork_reported is not None for trial in trials)
    return is_asked and not copy_on_fork(trials)


def is_copy_on_fork_unknown(trials: Sequence[Trial]) -> bool:
    return may_lack_copy_on_fork(trials) and copy_on_fork(trials) is None


def _is_fork_support_ignored(trials: Sequence[Trial]) -> bool:
    versions = [trial.version for trial in trials if trial.library.name == "libibverbs"]
    is_new = all(version and float(version) >= 51 for version in versions)
    return is_new and is_copy_on_fork_reported(trials)


def notes(examination: Examination) -> Iterator[str]:
    """Yield what the verdict does not cover."""
    machine, trials = examination.machine, examination.trials
    names = {trial.library.name for trial in trials}
    for trial in trials:
        if not trial.is_counted and trial.outcome == "aborted":
            yield (
                f"MPI does not start {title(trial)} here. "
                "A program that starts it by itself still aborts at a fork."
            )
    if "nccl-plugin" in names:
        yield "NCCL's plugin may set a fork-safe variable inside the job, which doctor cannot see."
    if examination.has_nccl and not _is_fork_support_ignored(trials):
        yield (
            "NCCL turns verbs fork support on inside the job. Its own pages do children no harm, "
            "but other libraries' may. Copy-on-fork with rdma-core 51 or newer ends that."
        )
    changes = examination.cure.changes if examination.cure else ()
    unforwarded = [name for name, value in changes if value and not name.startswith("OMPI_")]
    if unforwarded and any(title(trial).startswith("Open MPI") for trial in trials):
        flags = " ".join(f"-x {name}" for name in unforwarded)
        yield f"Over ssh, Open MPI's mpirun needs {flags} to reach the other hosts."
    if not machine.has_rdma and machine.devices:
        yield "The RDMA devices have no node in /dev here, so a job cannot use them."
    elif not machine.has_rdma:
        yield "With no RDMA device here, the verdict does not hold for hosts that have one."
    elif not any(trial.library.name == "libibverbs" and trial.started for trial in trials):
        yield "No buffer was registered with a device, so what a fork does to one was not tried."
    if may_lack_copy_on_fork(trials) and worst(verdicts(trials)) == "safe":
        lacks = "may have" if is_copy_on_fork_unknown(trials) else "has"
        yield (
            f"This kernel {lacks} no copy-on-fork, so a fork can corrupt registered huge pages. "
            "None are reserved now."
        )
