"""Makes `import forkguard` work in a job's Python that has nothing of ours installed.

The directory that holds the real package cannot go on PYTHONPATH: its other packages would hide
the job's own. So this stand-in goes there, and turns itself into the real package.
"""

import os as _os
import sys as _sys

_package = _os.path.normpath(_os.path.join(__file__, *[_os.pardir] * 4))
__path__[:] = [_package]
__file__ = _os.path.join(_package, "__init__.py")
_loader = _sys.modules[__name__].__loader__
exec(type(_loader)(__name__, __file__).get_code(__name__))  # type: ignore[call-arg, union-attr]
