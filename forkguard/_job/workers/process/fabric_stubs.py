"""Replaces mpi4py.MPI and Horovod with stubs in the server, so that no worker starts the fabric.

A worker can still ask a stub, or the placeholder of a communicator, for its rank and size.
"""

from __future__ import annotations

import contextlib
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

from forkguard._job.imports import starts_fabric
from forkguard._job.workers.base.introspection import base_names
from forkguard._job.workers.base.packages import package_of
from forkguard._job.workers.base.placeholder import USE_IN_RANK, Constant, Placeholder, explain

WHY = "MPI does not run in workers"
_HOROVOD_APIS = ("torch", "tensorflow", "keras", "tensorflow.keras", "mxnet")
# Functions and attributes that need no communication.
_QUERIES = (
    *("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size", "is_initialized"),
    *("name", "Get_rank", "Get_size", "Get_processor_name", "Is_initialized", "Is_finalized"),
)

_known: dict[str, dict[str, object]] = {}  # In a worker, what capture() returned.
# Other packages whose import started the fabric in a server, or killed it.
blocked_packages: set[str] = set()


def is_stubbed(module: str) -> bool:
    return starts_fabric(module) or package_of(module) in blocked_packages


def is_stubbed_class(kind: type) -> bool:
    return any(is_stubbed(name.rpartition(".")[0]) for name in base_names(kind))


def _query(owner: object) -> dict[str, object]:
    answers: dict[str, object] = {}
    for name in _QUERIES:
        with contextlib.suppress(Exception):
            member = getattr(owner, name)
            answers[name] = Constant(member()) if callable(member) else member
    return answers


def _running_mpi() -> Any:
    """A query before MPI_Init or after MPI_Finalize would abort the process."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    is_running = hasattr(mpi, "Is_finalized") and mpi.Is_initialized() and not mpi.Is_finalized()
    return mpi if is_running else None


def known_attributes(value: Any) -> dict[str, object]:
    """Return the attributes that the placeholder of a communicator can have."""
    mpi = _running_mpi()
    is_communicator = mpi and isinstance(value, mpi.Comm) and value
    is_group = type(value).__name__ in ("HorovodBasics", "ProcessGroup")
    return _query(value) if is_communicator or is_group else {}


def capture() -> dict[str, dict[str, object]]:
    names = (f"horovod.{api}" for api in _HOROVOD_APIS)
    known = {name: _query(sys.modules[name]) for name in names if name in sys.modules}
    if mpi := _running_mpi():
        constants = {name: value for name, value in vars(mpi).items() if type(value) is int}
        communicators = {"COMM_WORLD": mpi.COMM_WORLD, "COMM_SELF": mpi.COMM_SELF}
        known["mpi4py.MPI"] = {**constants, **communicators, **_query(mpi)}
    return known


def restore(known: dict[str, dict[str, object]]) -> None:
    _known.update(known)


class _Stub(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        module = self.__name__
        why = WHY if starts_fabric(module) else f"{module} cannot be imported without the fabric"
        placeholder = Placeholder(explain(f"{module}.{name}", why, USE_IN_RANK))
        return _known.get(module, {}).get(name, placeholder)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if is_stubbed(name) else None

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        return _Stub(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def install() -> None:
    if _Finder not in map(type, sys.meta_path):
        sys.meta_path.insert(0, _Finder())
