"""A bundle's libexec/forkguard: runs the command on a Python where forkguard is not installed."""

import os
import sys

sys.path.insert(0, os.path.join(os.path.dirname(os.path.dirname(__file__)), "lib"))

from forkguard.cli.main import main

try:
    sys.exit(main())
except ModuleNotFoundError as error:
    message = f"this command needs {error.name}, which a bundle lacks: use an installed forkguard"
    print(f"forkguard: {message}", file=sys.stderr)
    sys.exit(2)
