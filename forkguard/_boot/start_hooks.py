"""Enables the features that hook imports. Run by our sitecustomize, or later by the shim."""

import os
import sys


def _import_package() -> None:
    """Import forkguard by path, through the stub, under a file name that coverage tools skip."""
    path = os.path.join(os.path.dirname(__file__), "importable", "forkguard", "__init__.py")
    spec = sys.modules["_frozen_importlib_external"].spec_from_file_location("forkguard", path)
    code = spec.loader.get_code("forkguard")
    sys.modules["_imp"]._fix_co_filename(code, f"<forkguard>{path}")
    package = sys.modules["_frozen_importlib"].module_from_spec(spec)
    exec(code, vars(sys.modules.setdefault("forkguard", package)))


try:
    if "forkguard" not in sys.modules:
        _import_package()
    if os.environ.get("FORKGUARD_WORKERS") == "server":
        __import__("forkguard._job.workers", fromlist=["enable_for_run"]).enable_for_run()
    if os.environ.get("FORKGUARD_STALL_AFTER", "")[:1].isdigit():
        __import__("forkguard._job.collectives", fromlist=["enable"]).enable()
    if _profile := os.environ.get("FORKGUARD_ASSUMED"):
        __import__("forkguard._job.assume", fromlist=["enable"]).enable(_profile)
except (ImportError, AttributeError, OSError, ValueError):
    pass  # The shim still refuses the fork, and Python then raises OSError.
