"""The types of doctor's results. Ranks pass a HostCheck to each other as JSON."""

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
    packages: tuple[str, ...]  # "mpi4py 4.1.2", only for packages that load a fabric library


class Library(NamedTuple):
    name: str  # mpi, libfabric, libibverbs, nccl-plugin, or device for a device's node
    path: str
    source: str  # preload, library-path, system, python, wheel, mpirun, mpi, nccl-plugin or device


class Probe(NamedTuple):
    """One library, started in a child process that then forks. Before it runs, it is a plan."""

    library: Library
    with_huge_page: bool = False
    version: str | None = None
    started: tuple[str, ...] = ()  # transports, providers or devices
    loaded: tuple[tuple[str, str], ...] = ()  # the name and the path of each fabric library
    predicted: str | None = None  # the shim's verdict before the fork
    problem: str | None = None
    conditions: tuple[str, ...] = ()
    values: Mapping[str, str] = {}
    copy_on_fork: bool | None = None  # None if no device is open, or if it is unknown
    copy_on_fork_reported: bool | None = None  # what the kernel says; None with no device open
    outcome: str = "not-tried"  # or returned, aborted, child-segfault, no-memory, failed
    detail: str | None = None  # why it failed, or was not tried
    is_counted: bool = True  # False if the job seems not to start this library.

    @property
    def is_open_mpi(self) -> bool:
        return (self.version or "").startswith("Open MPI")

    @property
    def opens_device(self) -> bool:
        return self.library.name in ("libibverbs", "device")


class Cure(NamedTuple):
    changes: tuple[Change, ...]
    verdict: str  # of the probes, repeated with those changes
    cautions: tuple[str, ...]


class HostCheck(NamedTuple):
    machine: Machine
    python: Interpreter
    environment: Mapping[str, str]  # only the variables that affect a fork
    probes: tuple[Probe, ...]
    remarks: tuple[Remark, ...]
    cure: Cure | None
    has_nccl: bool


class RankResult(NamedTuple):
    host: str
    rank: int | None
    check: HostCheck


class HostGroup(NamedTuple):
    """Hosts with the same software, settings and results."""

    hosts: tuple[str, ...]
    ranks: tuple[int, ...]
    check: HostCheck
    verdict: str
    notes: tuple[str, ...]


class DoctorReport(NamedTuple):
    verdict: str
    groups: tuple[HostGroup, ...]  # the largest first
    findings: tuple[tuple[Finding, tuple[str, ...]], ...]  # each with its hosts
    missing_ranks: tuple[int, ...]
    notes: tuple[str, ...]


def as_tuples(value: Any) -> Any:
    """Turn JSON's lists back into tuples."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def host_check_from_json(document: Any) -> HostCheck:
    """Raise ValueError or TypeError if the document is not a serialised HostCheck."""
    machine, python, environment, probes, remarks, cure, has_nccl = as_tuples(document)
    kernel, devices, has_huge_pages = machine
    return HostCheck(
        Machine(kernel, tuple(Device(*device) for device in devices), has_huge_pages),
        Interpreter(*python),
        dict(environment),
        tuple(Probe(Library(*library), *rest) for library, *rest in probes),
        tuple(Remark(*remark) for remark in remarks),
        Cure(tuple(Change(*change) for change in cure[0]), *cure[1:]) if cure else None,
        has_nccl,
    )
