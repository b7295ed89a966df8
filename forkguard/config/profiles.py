"""Profiles describe a cluster, so that --assume can judge forks on a machine with no fabric."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from forkguard.config import documents
from forkguard.errors import SettingError

FORMAT = 1
VARIABLE = "FORKGUARD_ASSUMED"  # The shim reads no JSON, and another host may lack the file.
# In the order of the enum in csrc/verdict/hazard.h.
_VERDICTS = ("safe", "unknown", "will-abort", "unsafe", "child-may-crash")
_VERSION = re.compile(r"(\d{1,2})\.(\d{1,3})(?:\.(\d{1,3}))?", re.A)


class Profile(NamedTuple):
    name: str
    verdict: str  # For a fork after the job has started its fabric.
    python: str
    libfabric: str | None = None
    open_mpi: bool = False
    rdma_device: bool = False
    efa: bool = False
    copy_on_fork: bool = False  # The kernel has it and reports it.
    copy_on_fork_unknown: bool = False
    slingshot: bool = False
    # Only a shipped profile has these.
    is_from_2021: bool = False
    marks_no_pages: bool = False  # rdma-core 51 ignores fork support where the kernel copies.


SHIPPED = {
    "efa-2026": Profile(
        "efa-2026",
        "safe",
        "3.12",
        "2.3.1",
        open_mpi=True,
        rdma_device=True,
        efa=True,
        copy_on_fork=True,
        marks_no_pages=True,
    ),
    "infiniband-2026": Profile(
        "infiniband-2026", "safe", "3.12", rdma_device=True, copy_on_fork=True
    ),
    "efa": Profile(
        "efa",
        "will-abort",
        "3.9",
        "1.12.1",
        open_mpi=True,
        rdma_device=True,
        efa=True,
        is_from_2021=True,
    ),
    "verbs": Profile("verbs", "unsafe", "3.9", rdma_device=True),
}
_SAVED = Profile._fields[: Profile._fields.index("is_from_2021")]
_FIELD_TYPES = {
    "forkguard": str,
    "format": int,
    **dict.fromkeys(("name", "verdict", "python", "libfabric"), str),
    **{key: bool for key in _SAVED if Profile._field_defaults.get(key) is False},
}


def _version_numbers(version: str | None) -> tuple[int, ...]:
    match = _VERSION.match(version or "")
    return tuple(int(part or 0) for part in match.groups()) if match else (0, 0, 0)


def _name_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def load(choice: str) -> Profile:
    """`choice` is a shipped profile's name, or an absolute path."""
    if choice in SHIPPED:
        return SHIPPED[choice]
    if not os.path.exists(choice):
        hint = documents.nearest(os.path.basename(choice), SHIPPED)
        raise SettingError(
            f"the profile {choice!r} is no file, and is not shipped: {hint}, or a file from "
            "forkguard doctor --save"
        )
    document = documents.read_json(choice, "profile", FORMAT)
    fields = documents.check_keys(choice, document, _FIELD_TYPES, ("format", "verdict", "python"))
    fields = {key: fields[key] for key in Profile._fields if key in fields}
    profile = Profile(**{"name": _name_of(choice), **fields})
    if profile.verdict not in _VERDICTS:
        hint = documents.nearest(profile.verdict, _VERDICTS)
        raise SettingError(f"{choice}: verdict: {profile.verdict!r:.80} is unknown: {hint}")
    if _version_numbers(profile.python)[0] != 3:
        raise SettingError(f'{choice}: python: {profile.python!r:.80} is no version such as "3.9"')
    if profile.libfabric is not None and not _VERSION.match(profile.libfabric):
        raise SettingError(
            f'{choice}: libfabric: {profile.libfabric!r:.80} is no version such as "1.11.0"'
        )
    return profile


def save(path: str, profile: Profile) -> None:
    fields = dict(zip(_SAVED, profile._replace(name=_name_of(path))))
    documents.write_json(path, {"forkguard": "profile", "format": FORMAT, **fields})


def for_the_shim(profile: Profile) -> str:
    """Return the value of VARIABLE, which csrc/verdict/assumption.c reads."""
    major, minor, patch = _version_numbers(profile.libfabric)
    numbers = {
        "verdict": _VERDICTS.index(profile.verdict),
        "python": _version_numbers(profile.python)[1],
        "libfabric": (major * 1000 + minor) * 1000 + patch,
        **{key: int(value) for key, value in profile._asdict().items() if isinstance(value, bool)},
    }
    name = re.sub(r"[^\w.+-]", "_", profile.name, flags=re.A)[:60] or "_"
    return " ".join([*(f"{key}:{number}" for key, number in numbers.items()), f"name:{name}"])
