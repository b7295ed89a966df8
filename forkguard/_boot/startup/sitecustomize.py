"""Runs start_hooks.py in the job's Python, then imports the job's own sitecustomize.

Every Python that the job starts reads this file, so it must be valid Python 2.7.
"""

import os
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _here]
_start = os.path.join(os.path.dirname(_here), "start_hooks.py")

if sys.version_info >= (3, 8) and os.access(_start, os.R_OK):
    with open(_start, "rb") as _file:
        _code = compile(_file.read(), "<forkguard>" + _start, "exec")
    exec(_code, {"__file__": _start})

# If the job has none, this raises the ImportError that the site module expects and ignores.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
