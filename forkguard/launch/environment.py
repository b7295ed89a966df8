"""Builds the environment that loads the shim into a command and all its descendants."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from typing import Mapping

from forkguard import installation
from forkguard._util import launchers, out_pattern, ranks, trusted_paths
from forkguard._util.text import digest
from forkguard.config import hook, profiles
from forkguard.config.settings import (
    FROM_FILES,
    OUT_PATTERN,
    Settings,
    explicit_variables,
    variable,
)
from forkguard.errors import ForkguardError
from forkguard.records import runs

_UNFOLD = "FORKGUARD_UNFOLD"  # Makes the shim print every frame of a stack.
_REPORTER = "FORKGUARD_REPORTER"  # the Python that prints a merged report inside a launcher
# With a number appended, this holds a NAME=value that the shell of a bundle's wrapper dropped.
_DROPPED_PREFIX = "FORKGUARD_DROPPED_"
_NOT_PASSED_ON = (FROM_FILES, _UNFOLD, *map(variable, ("on_finding", "keep_days", "keep_size")))

# LD_PRELOAD has no quoting. The loader splits it at spaces and colons, and expands dollar signs.
_UNQUOTABLE = " :$"


def original_environment() -> dict[str, str]:
    """Return the environment as it was at exec. In the C locale, Python adds LC_CTYPE to it."""
    entries = [f"{name}={value}" for name, value in os.environ.items()]
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        entries = os.fsdecode(file.read()).split("\0")
    environment: dict[str, str] = {}
    for entry in entries:
        if entry.startswith(_DROPPED_PREFIX):
            entry = entry.partition("=")[2]
        name, is_assignment, value = entry.partition("=")
        if name and is_assignment:
            environment.setdefault(name, value)
    return environment


def _fits_ld_preload(path: str) -> bool:
    return not any(character in path for character in _UNQUOTABLE)


def _make_link(directory: str, package: str) -> str:
    if not trusted_paths.objection(directory):
        os.makedirs(directory, 0o700, exist_ok=True)
    if trusted_paths.objection(directory):  # Another user could replace it.
        raise PermissionError(directory)
    status = os.lstat(directory)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(directory)
    link = os.path.join(directory, digest(package))
    with contextlib.suppress(FileExistsError):
        os.symlink(package, link)
    return link


def _preloadable_package_directory() -> str:
    """Return a path to our package that LD_PRELOAD can hold: its own, or a private link."""
    package = installation.package_directory() or ""
    if _fits_ld_preload(package):
        return package
    user = os.geteuid()
    runtime = f"/run/user/{user}" if user else "/run"
    directories = [runs.user_directory("XDG_CACHE_HOME", "~/.cache"), f"{runtime}/forkguard"]
    # Only a rank may use /tmp. A launcher would pass the path to other hosts, where anybody may
    # have created it.
    if ranks.is_inside_launcher():
        directories.append(f"/tmp/forkguard-{user}")
    for directory in filter(_fits_ld_preload, directories):
        with contextlib.suppress(OSError):
            return _make_link(directory, package)
    raise ForkguardError(
        f"LD_PRELOAD cannot hold the path {package!r}, and no link to it can be made: "
        "set XDG_CACHE_HOME to a directory of yours with no space, colon or dollar sign in its path"
    )


def _preload(inherited: str, shim: str) -> str:
    """The job's libraries stay first, as sanitizers and allocators need."""
    others = [
        library
        for library in inherited.replace(" ", ":").split(":")
        if library and os.path.basename(library) != installation.SHIM_NAME
    ]
    return ":".join([*others, shim])


def _rare_variables(settings: Settings, run: runs.Run) -> dict[str, str]:
    """Most jobs need none of these, so an empty one is set only to override an inherited one."""
    pattern = settings.out_pattern if run.directory == settings.out else None
    variables = {
        OUT_PATTERN: pattern if pattern and pattern != out_pattern.literal(run.directory) else "",
        hook.VARIABLE: settings.on_finding.encoded() if settings.on_finding else "",
        variable("assume"): settings.assume,
        variable("baseline"): settings.baseline,
        variable("allow"): " ".join(settings.allow),
        profiles.VARIABLE: settings.assume
        and profiles.for_the_shim(profiles.load(settings.assume)),
    }
    return {name: value for name, value in variables.items() if value or name in os.environ}


def guarded(
    environment: dict[str, str], settings: Settings, run: runs.Run, *, has_summary: bool = False
) -> dict[str, str]:
    """Return the environment with our variables added.

    With a summary, which lists the safe forks, -v only makes the job print whole stacks.
    """
    shim = os.path.join(_preloadable_package_directory(), installation.SHIM_NAME)
    return {
        **{name: text for name, text in environment.items() if name not in _NOT_PASSED_ON},
        "LD_PRELOAD": _preload(environment.get("LD_PRELOAD", ""), shim),
        "FORKGUARD_MODE": settings.mode,
        "FORKGUARD_OUT": run.directory,
        "FORKGUARD_RUN": run.id,
        "FORKGUARD_ORIGIN": os.uname().nodename,
        "FORKGUARD_WORKERS": settings.workers,
        "FORKGUARD_VERBOSE": str(int(settings.verbose and not has_summary)),
        **({_UNFOLD: "1"} if settings.verbose and has_summary else {}),
        "FORKGUARD_STALL_AFTER": f"{settings.stall_after:.3f}" if settings.stall_after else "off",
        "FORKGUARD_KILL_ON_STALL": str(int(settings.kill_on_stall)),
        "FORKGUARD_WATCH": str(int(settings.watch)),
        "FORKGUARD_LINEAGE": launchers.EMPTY_LINEAGE,
        **({_REPORTER: sys.executable} if settings.stall_after or settings.on_finding else {}),
        **_rare_variables(settings, run),
    }


def exports(flags: Mapping[str, object], settings: Settings, run: runs.Run) -> dict[str, str]:
    """Return the variables for `forkguard env`.

    Values that came from a settings file are listed in FROM_FILES, so that a later command's own
    project file can override them.
    """
    variables = guarded({"LD_PRELOAD": os.environ.get("LD_PRELOAD", "")}, settings, run)
    chosen_by_user = {*explicit_variables(), *(name for name in flags if flags[name] is not None)}
    from_files = []
    for name, value in settings._asdict().items():
        key = variable(name)
        if name == "on_finding" and name in chosen_by_user:
            variables[hook.VARIABLE] = variables.get(hook.VARIABLE) or hook.OFF
        elif name in chosen_by_user and key not in _NOT_PASSED_ON:
            off = "off" if isinstance(value, str) else "0"
            variables[key] = variables.get(key) or ("1" if value is True else str(value or off))
        elif name not in ("out", "out_pattern") and key in variables:
            if value == Settings._field_defaults[name] and not os.environ.get(key):
                del variables[key]
            else:
                from_files.append(f"{name}={variables[key]}")
    return {**variables, FROM_FILES: ",".join(from_files) or "none"}
