"""The profile of the hosts that doctor examined."""

from __future__ import annotations

from forkguard.config.profiles import Profile
from forkguard.diagnosis.host import judge
from forkguard.diagnosis.host.model import Diagnosis


def of(diagnosis: Diagnosis) -> Profile:
    """A job dies on its worst host, so that one stands for all."""
    group = next(group for group in diagnosis.groups if group.verdict == diagnosis.verdict)
    examination = group.examination
    trials = [trial for trial in examination.trials if trial.is_counted]
    trials.sort(key=lambda trial: judge.verdict_of(trial) != group.verdict)
    named = (trial.values.get("libfabric", "").partition(" ")[2] for trial in trials)
    started = (trial.version for trial in trials if trial.library.name == "libfabric")
    return Profile(
        name="",
        verdict=group.verdict,
        python=examination.python.version,
        libfabric=next(filter(None, (*named, *started)), None),
        open_mpi=any(judge.title(trial).startswith("Open MPI") for trial in trials),
        rdma_device=examination.machine.has_rdma,
        efa=examination.machine.has_efa,
        copy_on_fork=bool(judge.copy_on_fork(trials)) and judge.is_copy_on_fork_reported(trials),
        copy_on_fork_unknown=judge.is_copy_on_fork_unknown(trials),
        slingshot=bool(examination.machine.slingshot_nodes),
    )
