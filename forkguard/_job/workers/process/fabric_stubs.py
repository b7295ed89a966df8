"""Keeps mpi4py and Horovod from starting in a worker, which may still ask for its rank."""

from __future__ import annotations

import contextlib
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

from forkguard._job.imports import starts_fabric
from forkguard._job.workers.absent import USE_IT_IN_THE_RANK, Absent, Answer, explain
from forkguard._job.workers.instances import per_class

WHY = "MPI runs in the rank alone"
_HOROVOD_QUERIES = ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size")
_HOROVOD_FRONTS = ("torch", "tensorflow", "keras", "tensorflow.keras", "mxnet")

_known: dict[str, dict[str, object]] = {}
# Other packages, whose import was found to start the fabric in a server or to end it.
refused: set[str] = set()


def covers(module: str) -> bool:
    return starts_fabric(module) or (bool(refused) and module.partition(".")[0] in refused)


def why(module: str) -> str:
    return WHY if starts_fabric(module) else f"{module} cannot be imported without the fabric"


@per_class
def _modules_of(kind: type) -> set[str]:
    return {str(getattr(base, "__module__", "")) for base in kind.__mro__}


def belongs_to_fabric(kind: type) -> bool:
    return any(map(covers, _modules_of(kind)))


def _ask(owner: Any, queries: tuple[str, ...]) -> dict[str, object]:
    answers: dict[str, object] = {}
    for query in queries:
        with contextlib.suppress(Exception):
            answers[query] = Answer(getattr(owner, query)())
    return answers


def _is_running(mpi: Any) -> bool:
    return hasattr(mpi, "Is_finalized") and mpi.Is_initialized() and not mpi.Is_finalized()


def known_of(value: Any) -> dict[str, object]:
    """Return the answers that need no communication."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    if _is_running(mpi) and isinstance(value, mpi.Comm) and value:
        rank, size = value.Get_rank(), value.Get_size()
        return {"rank": rank, "size": size, "Get_rank": Answer(rank), "Get_size": Answer(size)}
    if type(value).__name__ == "HorovodBasics":
        return _ask(value, (*_HOROVOD_QUERIES, "is_initialized"))
    if type(value).__name__ == "ProcessGroup":
        return _ask(value, ("rank", "size", "name"))
    return {}


def capture() -> dict[str, dict[str, object]]:
    known = {
        name: _ask(sys.modules[name], (*_HOROVOD_QUERIES, "is_initialized"))
        for name in (f"horovod.{front}" for front in _HOROVOD_FRONTS)
        if name in sys.modules
    }
    mpi: Any = sys.modules.get("mpi4py.MPI")
    if _is_running(mpi):
        known["mpi4py.MPI"] = {
            **{name: value for name, value in vars(mpi).items() if type(value) is int},
            **_ask(mpi, ("Get_processor_name", "Is_initialized", "Is_finalized")),
            "COMM_WORLD": mpi.COMM_WORLD,
            "COMM_SELF": mpi.COMM_SELF,
        }
    return known


def restore(known: dict[str, dict[str, object]]) -> None:
    _known.update(known)


class _StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        absent = Absent(explain(f"{self.__name__}.{name}", why(self.__name__), USE_IT_IN_THE_RANK))
        return _known.get(self.__name__, {}).get(name, absent)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if covers(name) else None

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def install() -> None:
    if _Finder not in map(type, sys.meta_path):
        sys.meta_path.insert(0, _Finder())
