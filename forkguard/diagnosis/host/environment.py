"""Builds the probes' environment: the job's own, without the launcher's variables.

With those, a probe's MPI_Init would join the user's job.
"""

from __future__ import annotations

import re
from typing import Mapping

# What launchers set. OMPI_MCA_ and PMIX_MCA_ also hold the user's own settings, which stay.
_LAUNCHER_VARIABLES = re.compile(
    r"OMPI_MCA_(ess|orte|prte|pmix|plm|schizo|initial_wdir|num_procs|cpu_type|shmem_RUNTIME)"
    r"|OMPI_(?!MCA_|ALLOW_RUN_AS_ROOT)|PMIX_(?!MCA_|INSTALL_PREFIX)|OPAL_USER_PARAMS_GIVEN"
    r"|PMI_|PMI2_|PRTE_(?!PREFIX)|ORTE_|SLURM_|SLURMD_|HYDRA_|HYDI_|I_MPI_HYDRA_|MPI_LOCAL"
    r"|MPIRUN_|MV2_COMM_|PALS_|ALPS_|FLUX_|JSM_|HOROVOD_|TORCHELASTIC_|FORKGUARD_"
    r"|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)$|MASTER_(ADDR|PORT)$"
)

_NO_SIDE_EFFECTS = {
    "OMPI_MCA_ess_singleton_isolated": "1",  # Keeps Open MPI 4 from starting a daemon.
    "HWLOC_COMPONENTS": "-gl",  # Keeps hwloc from connecting to ten X displays.
    "IPATH_NO_BACKTRACE": "1",  # These keep PSM and PSM2 from writing a file at a crash.
    "HFI_NO_BACKTRACE": "1",
}

_FABRIC_VARIABLES = re.compile(
    r"(FI|CXI|IBV|RDMAV?|EFA|OMPI|OPAL|UCX|I_MPI|MPI4PY|LD)_|(PYTHON)?(PATH|HOME)$"
)


def for_probes(environment: Mapping[str, str]) -> dict[str, str]:
    own = {name: text for name, text in environment.items() if not _LAUNCHER_VARIABLES.match(name)}
    return {**own, **_NO_SIDE_EFFECTS}


def fabric_variables(environment: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the variables that must be equal for two ranks of a host to share one check."""
    return sorted(
        item for item in for_probes(environment).items() if _FABRIC_VARIABLES.match(item[0])
    )
