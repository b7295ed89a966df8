"""Run by a rank, with python -I -S: see csrc/output/helper.c."""

import os
import site
import sys
from importlib.util import find_spec

sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__)))))

try:
    if not find_spec("psutil"):  # An editable install, or it was already installed elsewhere.
        site.main()
        site.addsitedir(site.getusersitepackages())
    from forkguard.cli.live_report import main

    main(*sys.argv[1:])
except Exception as error:  # For a stall, the ranks then print their own parts.
    if sys.argv[3] == "finding":
        print(f"forkguard: cannot run the on-finding command: {error!r}", file=sys.stderr)
    sys.exit(1)
