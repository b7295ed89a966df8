"""What an examination of a host consists of. It travels between ranks as JSON."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, NamedTuple

from forkguard.catalogue.variables import Change, Remark
from forkguard.diagnosis.model import Finding

VERDICTS = ("safe", "child-may-crash", "unknown", "unsafe", "will-abort")  # mildest first


def worst(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=VERDICTS.index, default="safe")


class Device(NamedTuple):
    name: str
    driver: str | None
    is_usable: bool  # A container often sees a device in /sys and has no node for it.

    @property
    def is_slingshot(self) -> bool:
        return self.name.startswith("cxi") and self.name[3:].isdigit()


class Machine(NamedTuple):
    kernel: str
    devices: tuple[Device, ...]
    has_huge_pages: bool

    @property
    def has_rdma(self) -> bool:
        return any(device.is_usable for device in self.devices)

    @property
    def has_verbs(self) -> bool:
        return any(device.is_usable and not device.is_slingshot for device in self.devices)

    @property
    def slingshot_nodes(self) -> tuple[str, ...]:
        usable = (device for device in self.devices if device.is_usable and device.is_slingshot)
        return tuple(f"/dev/{device.name}" for device in usable)

    @property
    def has_efa(self) -> bool:
        return any(device.is_usable and device.driver == "efa" for device in self.devices)


class Interpreter(NamedTuple):
    path: str
    version: str
    packages: tuple[str, ...]  # "mpi4py 4.1.2", for those that bring a fabric in


class Library(NamedTuple):
    name: str  # mpi, libfabric, libibverbs, nccl-plugin, or device for a device's node
    path: str
    source: str  # preload, library-path, system, python, wheel, mpirun, mpi, nccl-plugin or device


class Trial(NamedTuple):
    """One library, started in a throw-away process that then forks."""

    library: Library
    with_huge_page: bool = False
    version: str | None = None
    started: tuple[str, ...] = ()  # transports, providers or devices
    loaded: tuple[tuple[str, str], ...] = ()  # the name and the path of each fabric library
    foreseen: str | None = None  # the shim's verdict
    problem: str | None = None
    conditions: tuple[str, ...] = ()
    values: Mapping[str, str] = {}
    copy_on_fork: bool | None = None  # None with no device open, or in doubt
    copy_on_fork_reported: bool | None = None  # None with no device open
    outcome: str = "not-tried"  # or returned, aborted, child-segfault, no-memory, failed
    detail: str | None = None  # why it failed, or was not tried
    is_counted: bool = True  # Else the job is taken not to start this library.


class Cure(NamedTuple):
    changes: tuple[Change, ...]
    verdict: str  # of the trials, repeated with those changes
    cautions: tuple[str, ...]


class Examination(NamedTuple):
    machine: Machine
    python: Interpreter
    environment: Mapping[str, str]  # only the variables that bear on a fork
    trials: tuple[Trial, ...]
    remarks: tuple[Remark, ...]
    cure: Cure | None
    has_nccl: bool


class Member(NamedTuple):
    host: str
    rank: int | None


class Group(NamedTuple):
    """Hosts that are alike."""

    hosts: tuple[str, ...]
    ranks: tuple[int, ...]
    examination: Examination
    verdict: str
    notes: tuple[str, ...]


class Diagnosis(NamedTuple):
    verdict: str
    groups: tuple[Group, ...]  # the largest first
    findings: tuple[tuple[Finding, tuple[str, ...]], ...]  # each with its hosts
    missing_ranks: tuple[int, ...]
    notes: tuple[str, ...]


def as_tuples(value: Any) -> Any:
    """Undo what JSON does to tuples."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def read_examination(document: Any) -> Examination:
    """Raise ValueError or TypeError if it is not what json made of an Examination."""
    machine, python, environment, trials, remarks, cure, has_nccl = as_tuples(document)
    kernel, devices, has_huge_pages = machine
    return Examination(
        Machine(kernel, tuple(Device(*device) for device in devices), has_huge_pages),
        Interpreter(*python),
        dict(environment),
        tuple(Trial(Library(*library), *rest) for library, *rest in trials),
        tuple(Remark(*remark) for remark in remarks),
        Cure(tuple(Change(*change) for change in cure[0]), *cure[1:]) if cure else None,
        has_nccl,
    )
