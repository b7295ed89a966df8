"""The environment that guards a command and all that it starts."""

from __future__ import annotations

import contextlib
import os
import stat
from typing import Mapping

from forkguard import installation, profiles, runs
from forkguard.errors import ForkguardError
from forkguard.settings import FROM_FILES, Settings, users_variables, variable

# The shim rewrites this value in place (csrc/base/rank.c), so it has its full width from the start.
_NO_LINEAGE = "0" * 64

# The loader splits LD_PRELOAD at these and expands the last, and knows no quoting.
_UNQUOTABLE = " :$"


def users_environment() -> dict[str, str]:
    """Return the environment as we got it: in the C locale, Python sets LC_CTYPE for itself."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        original = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        environment.pop("LC_CTYPE", None)
        if original:
            environment["LC_CTYPE"] = os.fsdecode(original[0].partition(b"=")[2])
    return environment


def _is_nameable(path: str) -> bool:
    return not any(character in path for character in _UNQUOTABLE)


def _link_in(directory: str, package: str) -> str:
    from hashlib import sha256

    os.makedirs(directory, 0o700, exist_ok=True)
    status = os.lstat(directory)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(directory)
    link = os.path.join(directory, sha256(os.fsencode(package)).hexdigest()[:16])
    with contextlib.suppress(FileExistsError):
        os.symlink(package, link)
    return link


def nameable_package_directory() -> str:
    """Return a path to our package that LD_PRELOAD can hold: its own, or a private link to it."""
    package = installation.package_directory() or ""
    if _is_nameable(package):
        return package
    cache = runs.user_directory("XDG_CACHE_HOME", "~/.cache")
    for directory in filter(_is_nameable, (cache, f"/tmp/forkguard-{os.geteuid()}")):
        with contextlib.suppress(OSError):
            return _link_in(directory, package)
    raise ForkguardError(
        f"LD_PRELOAD cannot name {package!r}, and no link to it can be made: set XDG_CACHE_HOME "
        "to a directory of yours with no space, colon or dollar sign in its path"
    )


def _preload(own: str, shim: str) -> str:
    """The job's libraries stay first, as sanitizers and allocators need."""
    others = [
        library
        for library in own.replace(" ", ":").split(":")
        if library and os.path.basename(library) != installation.SHIM_NAME
    ]
    return ":".join([*others, shim])


def _python_path(own: str, package: str, settings: Settings) -> str:
    needs_sitecustomize = settings.workers == "server" or settings.stall_after or settings.assume
    names = ["startup", "importable"] if needs_sitecustomize else ["importable"]
    ours = [os.path.join(package, "_boot", name) for name in names]
    others = own.split(":") if own else []
    stale = ("/_boot/startup", "/_boot/importable")
    return ":".join([*ours, *(entry for entry in others if not entry.endswith(stale))])


def _for_ci(settings: Settings) -> dict[str, str]:
    """Most jobs need none of these. They are cleared only where they would be inherited."""
    variables = {
        variable("assume"): settings.assume,
        variable("baseline"): settings.baseline,
        variable("allow"): " ".join(settings.allow),
        profiles.VARIABLE: settings.assume
        and profiles.for_the_shim(profiles.load(settings.assume)),
    }
    return {name: value for name, value in variables.items() if value or name in os.environ}


def guarded(environment: dict[str, str], settings: Settings, run: runs.Run) -> dict[str, str]:
    package = nameable_package_directory()
    shim = os.path.join(package, installation.SHIM_NAME)
    return {
        **{name: value for name, value in environment.items() if name != FROM_FILES},
        "LD_PRELOAD": _preload(environment.get("LD_PRELOAD", ""), shim),
        "PYTHONPATH": _python_path(environment.get("PYTHONPATH", ""), package, settings),
        "FORKGUARD_MODE": settings.mode,
        "FORKGUARD_OUT": run.directory,
        "FORKGUARD_RUN": run.id,
        "FORKGUARD_ORIGIN": os.uname().nodename,
        "FORKGUARD_WORKERS": settings.workers,
        "FORKGUARD_VERBOSE": str(int(settings.verbose)),
        "FORKGUARD_STALL_AFTER": f"{settings.stall_after:.3f}" if settings.stall_after else "off",
        "FORKGUARD_KILL_ON_STALL": str(int(settings.kill_on_stall)),
        "FORKGUARD_WATCH": str(int(settings.watch)),
        "FORKGUARD_LINEAGE": _NO_LINEAGE,
        **_for_ci(settings),
    }


def exports(flags: Mapping[str, object], settings: Settings, run: runs.Run) -> dict[str, str]:
    """Return the variables that guard a shell's later commands, and leave them their own say."""
    paths = {name: os.environ.get(name, "") for name in ("LD_PRELOAD", "PYTHONPATH")}
    variables = guarded(paths, settings, run)
    chosen_by_user = {*users_variables(), *(name for name in flags if flags[name] is not None)}
    from_files = []
    for name, value in settings._asdict().items():
        key = variable(name)
        if name in chosen_by_user:
            off = "off" if isinstance(value, str) else "0"
            variables[key] = variables.get(key) or ("1" if value is True else str(value or off))
        elif name != "out" and key in variables:
            if value == Settings._field_defaults[name] and not os.environ.get(key):
                del variables[key]
            else:
                from_files.append(f"{name}={variables[key]}")
    return {**variables, FROM_FILES: ",".join(from_files) or "none"}
