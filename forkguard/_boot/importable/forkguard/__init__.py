"""Makes `import forkguard` work in a job's Python that does not have it installed.

The directory that holds the real package cannot go on the job's path: its other packages would
shadow the job's own. So this stub goes there, and runs the real package's code as its own.
It must be valid Python 2.7.
"""

import os as _os
import sys as _sys

# Our code would raise SyntaxError there, which a job's optional import does not catch.
if _sys.version_info < (3, 8):  # noqa: UP036
    _missing = ImportError if _sys.version_info < (3, 6) else ModuleNotFoundError
    raise _missing("forkguard's Python API needs Python 3.8; `forkguard run` guards older ones")

_package = _os.path.normpath(_os.path.join(__file__, *[_os.pardir] * 4))
_machinery = _sys.modules["_frozen_importlib_external"]  # Importing importlib would slow the start.


class _Loader(_machinery.SourceFileLoader):  # type: ignore[misc, name-defined]
    """Hides our files from coverage tools, which skip file names that start with "<"."""

    def get_code(self, name):  # type: ignore[no-untyped-def]
        code = super().get_code(name)
        _sys.modules["_imp"]._fix_co_filename(code, "<forkguard>" + self.path)
        directory, file = _os.path.split(self.path)
        if file == "__init__.py":
            finder = _machinery.FileFinder(directory, (_Loader, [".py"]))
            _sys.path_importer_cache[directory] = finder
        return code


__path__[:] = [_package]
__file__ = _os.path.join(_package, "__init__.py")
exec(_Loader(__name__, __file__).get_code(__name__))  # type: ignore[no-untyped-call]
