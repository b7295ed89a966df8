"""Takes the place of psutil's C extension in a bundle.

The extension fits only some Pythons and glibcs, and it crashes a free-threaded Python. On Linux,
psutil reads what forkguard asks of it from /proc, in Python. It only needs these names to import.
"""

import sys
from resource import getpagesize as getpagesize


def __getattr__(name: str) -> object:
    if name == "version":
        return int(sys.modules["psutil"].__version__.replace(".", ""))
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *arguments: None
