"""The job's environment without its launcher, so that a trial cannot join the user's job."""

from __future__ import annotations

import re
from typing import Iterable, Mapping

from forkguard.catalogue.variables import Change

# What launchers set. OMPI_MCA_ and PMIX_MCA_ also hold the user's own settings, which stay.
_LAUNCHERS = re.compile(
    r"OMPI_MCA_(ess|orte|prte|pmix|plm|schizo|initial_wdir|num_procs|cpu_type|shmem_RUNTIME)"
    r"|OMPI_(?!MCA_|ALLOW_RUN_AS_ROOT)|PMIX_(?!MCA_|INSTALL_PREFIX)|OPAL_USER_PARAMS_GIVEN"
    r"|PMI_|PMI2_|PRTE_(?!PREFIX)|ORTE_|SLURM_|SLURMD_|HYDRA_|HYDI_|I_MPI_HYDRA_|MPI_LOCAL"
    r"|MPIRUN_|MV2_COMM_|PALS_|ALPS_|FLUX_|JSM_|HOROVOD_|TORCHELASTIC_|FORKGUARD_"
    r"|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)$|MASTER_(ADDR|PORT)$"
)

_ALONE_AND_TIDY = {
    "OMPI_MCA_ess_singleton_isolated": "1",  # Else Open MPI 4 starts a daemon.
    "HWLOC_COMPONENTS": "-gl",  # Else hwloc knocks at ten X displays.
    "IPATH_NO_BACKTRACE": "1",  # These two would write a file at every crash.
    "HFI_NO_BACKTRACE": "1",
}

_STEERING = re.compile(
    r"(FI|CXI|IBV|RDMAV?|EFA|OMPI|OPAL|UCX|I_MPI|MPI4PY|LD)_|(PYTHON)?(PATH|HOME)$"
)


def for_trials(environment: Mapping[str, str]) -> dict[str, str]:
    own = {name: value for name, value in environment.items() if not _LAUNCHERS.match(name)}
    return {**own, **_ALONE_AND_TIDY}


def changed(environment: Mapping[str, str], changes: Iterable[Change]) -> dict[str, str]:
    merged = {**environment, **dict(changes)}
    return {name: value for name, value in merged.items() if value is not None}


def steering(environment: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return what must be equal for two ranks on one host to share an examination."""
    return sorted(item for item in for_trials(environment).items() if _STEERING.match(item[0]))
