"""Reads this host's kernel release, RDMA devices and huge pages from /sys and /proc."""

from __future__ import annotations

import os

from forkguard._util import files
from forkguard._util.files import list_directory
from forkguard.diagnosis.host.model import Device, Machine

_DEVICES = "/sys/class/infiniband"
_VERBS_DEVICES = "/sys/class/infiniband_verbs"
_NODES = "/dev/infiniband"
_SLINGSHOT_DEVICES = "/sys/class/cxi"


def _read(path: str) -> str:
    return files.read(path).decode(errors="replace").strip()


def _driver(directory: str) -> str | None:
    link = f"{directory}/device/driver"
    return os.path.basename(os.readlink(link)) if os.path.islink(link) else None


def _verbs_devices() -> tuple[Device, ...]:
    nodes = map(os.path.basename, verbs_nodes())
    usable = {_read(f"{_VERBS_DEVICES}/{node}/ibdev") or node for node in nodes}
    return tuple(
        Device(name, _driver(f"{_DEVICES}/{name}"), name in usable)
        for name in sorted(usable.union(list_directory(_DEVICES)))
    )


def _slingshot_devices() -> tuple[Device, ...]:
    nodes = list_directory("/dev")
    devices = (
        Device(name, "cxi", name in nodes)
        for name in sorted({*nodes, *list_directory(_SLINGSHOT_DEVICES)})
    )
    return tuple(device for device in devices if device.is_slingshot)


def verbs_nodes() -> list[str]:
    return [f"{_NODES}/{node}" for node in list_directory(_NODES) if node.startswith("uverbs")]


def meminfo(name: str) -> int:
    for line in _read("/proc/meminfo").splitlines():
        if line.startswith(f"{name}:"):
            return int(line.split()[1])
    return 0


def read() -> Machine:
    surplus = _read("/proc/sys/vm/nr_overcommit_hugepages") not in ("", "0")
    devices = _verbs_devices() + _slingshot_devices()
    return Machine(os.uname().release, devices, meminfo("HugePages_Total") > 0 or surplus)
