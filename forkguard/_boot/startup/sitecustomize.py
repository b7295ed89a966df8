"""Readies forkguard's hooks in the job's Python, then steps aside for the job's own sitecustomize.

Every Python that the job starts reads this file, so its syntax must suit 2.7 too.
"""

import os
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _here]
_waking_events = {"import", "os.fork", "os.forkpty"}
_waking_packages = {"_posixsubprocess"}
if os.environ.get("FORKGUARD_WORKERS") == "server":
    # The fork server must see a fabric coming, and every lock that a worker may need.
    _waking_packages |= {"ctypes", "horovod", "mpi4py", "multiprocess", "multiprocessing"}


def _start_hooks():  # type: () -> None
    _waking_events.clear()
    path = os.path.join(os.path.dirname(_here), "start_hooks.py")
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError:
        return
    exec(compile(source, path, "exec"), {"__file__": path})


def _wake(event, arguments):  # type: (str, tuple[object, ...]) -> None
    # A Python that starts no process never pays for importing the hooks.
    if event in _waking_events and (
        event != "import" or str(arguments[0]).partition(".")[0] in _waking_packages
    ):
        _start_hooks()


if sys.version_info >= (3, 8):  # noqa: UP036
    if _waking_packages.intersection(sys.modules):
        _start_hooks()
    else:
        sys.addaudithook(_wake)

# If the job has none, this raises the ImportError that the site module expects and ignores.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
