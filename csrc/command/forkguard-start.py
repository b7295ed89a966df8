#!python
"""Finds the installed package for the `forkguard` command, which runs this with python -I -S.

The site module would run the sitecustomize and the .pth files of an environment that may be the
job's, such as the file that starts coverage. So it is used only if a package is missing without it.
"""

# No __future__ import: uv may put a string for sh before the docstring.
import contextlib
import gc
import os
import sys
from importlib.util import find_spec

# This package and its dependencies. tests/launch/test_command.py compares it with pyproject.toml.
_NEEDED = ["forkguard", "cffi", "elftools", "jinja2", "psutil", "rich", "shtab"]
_NEEDED += ["webencodings", "xopen"]
_NEEDED += ["ahocorasick_rs"] if sys.version_info < (3, 15) else []
_NEEDED += ["tomli"] if sys.version_info < (3, 11) else []


def _is_complete() -> bool:
    return all(map(find_spec, _NEEDED))


def _extend_path() -> None:
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    release = "python{}.{}".format(*sys.version_info) + "t" * ("t" in getattr(sys, "abiflags", ""))
    own = [
        os.path.join(prefix, library, release, packages)
        for library in ("lib", "lib64")
        for packages in ("site-packages", "dist-packages")
    ]
    if os.path.isfile(os.path.join(prefix, "forkguard", "__main__.py")):  # pip install --target
        own.append(prefix)
    sys.path += filter(os.path.isdir, own)
    if _is_complete():
        return

    # An editable install, or dependencies that were already installed elsewhere.
    import site

    for directory in (*own, site.getusersitepackages(), *site.getsitepackages([sys.base_prefix])):
        site.addsitedir(directory)
    if not _is_complete():  # A cluster's modules give each package a prefix of its own.
        sys.path += filter(os.path.isabs, os.environ.get("PYTHONPATH", "").split(os.pathsep))


if __name__ == "__main__":
    # A `pkill python` that is meant for the job must not hit its supervisor.
    with contextlib.suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as name:
        name.write(b"forkguard")
    gc.set_threshold(20_000)  # Start faster: imports make no garbage to collect.
    _extend_path()
    from forkguard.cli.main import main

    sys.exit(main())
