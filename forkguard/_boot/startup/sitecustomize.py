"""Starts forkguard's hooks in the job's Python, then steps aside for the job's own sitecustomize.

Every Python that the job starts reads this file, so its syntax must suit 2.7 too.
"""

import os
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _here]

if sys.version_info >= (3, 8):  # noqa: UP036
    try:  # noqa: SIM105 (contextlib is slow to import)
        __import__("forkguard._job.hooks", fromlist=["install"]).install()
    except ImportError:
        pass  # The job changed PYTHONPATH. The shim starts the hooks when a fabric arrives.

# If the job has none, this raises the ImportError that the site module expects and ignores.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
