"""Run by our sitecustomize or by the shim, in the middle of a job, whatever its sys.path is."""

import os
import sys

_stand_in = os.path.join(os.path.dirname(__file__), "importable")
sys.path.insert(0, _stand_in)
try:
    __import__("forkguard")
    if os.environ.get("FORKGUARD_WORKERS") == "server":
        __import__("forkguard._job.workers", fromlist=["enable_for_run"]).enable_for_run()
    if os.environ.get("FORKGUARD_STALL_AFTER", "")[:1].isdigit():
        __import__("forkguard._job.collectives", fromlist=["enable"]).enable()
    if os.environ.get("FORKGUARD_ASSUMED"):
        __import__("forkguard._job.assuming", fromlist=["enable"]).enable(
            os.environ["FORKGUARD_ASSUMED"]
        )
except (ImportError, AttributeError, ValueError):
    pass  # The shim still refuses the fork, and Python then raises OSError.
finally:
    sys.path.remove(_stand_in)
