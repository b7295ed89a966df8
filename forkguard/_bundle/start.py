"""A bundle's libexec/forkguard: the command, on a Python that has nothing of ours installed."""

import os
import sys

sys.path.insert(0, os.path.join(os.path.dirname(os.path.dirname(__file__)), "lib"))

from forkguard.cli.main import main

try:
    sys.exit(main())
except ModuleNotFoundError as error:
    print(f"forkguard: a bundle lacks {error.name}: use an installed forkguard", file=sys.stderr)
    sys.exit(2)
