"""One module for each kind of ending, named after it, whose RULE is an EndingRule.

To add a kind, write its module and list it here. Within one tier, the earlier kind wins.
"""

from __future__ import annotations

from importlib import import_module

from forkguard.diagnosis.endings.model import EndingRule

_MODULES = """
    node_failure oom_kill cuda_after_fork fork_deadlock grpc_fork loader_shm loader_worker_killed
    collective_mismatch mpi_error rank_exception rank_segfault rank_killed rank_exited_early
    fabric_error nccl_timeout gloo_timeout store_timeout jax_coordination engine_timeout
    time_limit mpi_peer_lost cancelled
""".split()  # noqa: SIM905

RULES: tuple[EndingRule, ...] = tuple(import_module(f"{__name__}.{m}").RULE for m in _MODULES)
