"""The MCA parameters that Open MPI would take from its files and the environment."""

from __future__ import annotations

import os
from typing import Iterable, Mapping

from forkguard._util import files

_PREFIXES = ("OMPI_MCA_", "PRTE_MCA_")


def _read(path: str) -> dict[str, str]:
    found = {}
    for line in os.fsdecode(files.read(path)).split("\n"):
        words = line.split()
        if words[:1] in (["-mca"], ["--mca"]) and len(words) > 2:
            found[words[1]] = " ".join(words[2:]).strip("\"'")
        elif "=" in line:
            name, _, value = line.partition("=")
            found[name.strip()] = value.strip()
    return found


def _default_files(launcher: str | None, environment: Mapping[str, str]) -> list[str]:
    prefix = launcher and os.path.dirname(os.path.dirname(os.path.realpath(launcher)))
    prefix = environment.get("OPAL_PREFIX") or prefix or "/usr"
    directories = [f"{prefix}/etc"]
    if "OPAL_SYSCONFDIR" in environment:
        directories = [environment["OPAL_SYSCONFDIR"]]
    elif "OPAL_DESTDIR" in environment:
        directories.append(f"{environment['OPAL_DESTDIR']}/etc/openmpi")
    elif prefix == "/usr":  # Debian
        directories.append("/etc/openmpi")
    elif prefix.startswith("/usr/lib64/"):  # Red Hat
        directories.append(f"/etc/openmpi-{os.uname().machine}")
    own = os.path.expanduser("~/.openmpi/mca-params.conf")
    return [own, *(f"{directory}/openmpi-mca-params.conf" for directory in directories)]


def in_effect(
    launcher: str | None,
    environment: Mapping[str, str],
    given: Mapping[str, str],
    tuning_files: Iterable[str] = (),
) -> dict[str, str]:
    """Return every parameter's value. `given` holds those from the command line."""
    direct = {k.split("_", 2)[2]: v for k, v in environment.items() if k.startswith(_PREFIXES)}
    direct.update(given)
    named = direct.get("mca_base_param_files") or direct.get("mca_param_files")
    paths = named.replace(",", ":").split(":") if named else _default_files(launcher, environment)
    from_files: dict[str, str] = {}
    for path in (*tuning_files, *paths):
        from_files = {**_read(path), **from_files}
    return {**from_files, **direct}
