"""Clues to the job's fabric, settings and libraries."""

from __future__ import annotations

import functools

from forkguard.diagnosis.logs.matches import Matches
from forkguard.diagnosis.logs.signatures import Signature

_clue = functools.partial(Signature, is_clue=True)
_IS_ON = r"""(?:environment var)? ["']?(?:=|:|set to)["']?(?:1|true|yes|on)"""

SIGNATURES = (
    EFA := _clue(
        "rovider is efa|FI_PROVIDER|:efa:|provider: efa|libefa|rdmap",
        r"""rovider (?:is|:) efa | FI_PROVIDER ["']? [=:] ["']? efa | :efa: | rdmap\d+s\d""",
    ),
    VERBS := _clue("NET/IB|mlx5_|mlx4_|btl_openib", r"NET/IB: Using | mlx[45]_\d | btl_openib"),
    NCCL_VERBS := _clue("NET/IB", "NET/IB: Using"),
    NO_RDMA := _clue("Using network Socket|NET/IB : No device"),
    VERBS_FORK_SAFE := _clue("V_FORK_SAFE", rf"(?:RDMAV|IBV)_FORK_SAFE {_IS_ON}"),
    EFA_FORK_SAFE := _clue("FI_EFA_FORK_SAFE", rf"FI_EFA_FORK_SAFE {_IS_ON}"),
    CXI_FORK_SAFE := _clue("CXI_FORK_SAFE", r"""(?<!FI_) CXI_FORK_SAFE ["']? [=:]"""),
    OPEN_MPI := _clue(
        "Process received signal|OMPI_|orte_init|Open MPI|Primary job|mpirun noticed"
    ),
    MPI := _clue("hvd.init|Horovod|horovod|MPI|mpi4py|mpirun|mpiexec"),
    SPAWN := _clue(
        "spawn|forkserver",
        r"""(?:start[_-]?method|context) [(=:]? ["']? (?:spawn|forkserver)
        | popen_spawn | spawn_main""",
    ),
    PYTHON_VERSION := _clue("", r"/lib/(?:lib)?python(?P<detail>[23]\.\d{1,2})(?:/|\.so)"),
)


def conditions(matches: Matches) -> frozenset[str]:
    """Return the catalogue's conditions that hold for the whole job."""
    versions = [tuple(map(int, match.detail.split("."))) for match in matches.of(PYTHON_VERSION)]
    holds = {
        "efa": matches.has(EFA),
        "open-mpi": matches.has(OPEN_MPI),
        "before-python-3.10": versions and max(versions) < (3, 10),
    }
    return frozenset(name for name in holds if holds[name])
