"""Makes `import forkguard` work in a job's Python that has nothing of ours installed.

The directory that holds the real package cannot go on PYTHONPATH: its other packages would hide
the job's own. So this stand-in goes there, and turns itself into the real package.
"""

import os as _os
import sys as _sys

# Not the SyntaxError of our code, which a job's optional import would not catch.
if _sys.version_info < (3, 8):  # noqa: UP036
    _missing = ImportError if _sys.version_info < (3, 6) else ModuleNotFoundError
    raise _missing("forkguard's Python API needs Python 3.8; `forkguard run` guards older ones")

_package = _os.path.normpath(_os.path.join(__file__, *[_os.pardir] * 4))
__path__[:] = [_package]
__file__ = _os.path.join(_package, "__init__.py")
# Not this module's own loader, which may be pytest's.
_loader = _sys.modules["_frozen_importlib_external"].SourceFileLoader(__name__, __file__)
exec(_loader.get_code(__name__))
