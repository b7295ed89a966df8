"""Run by a rank's watchdog, with python -I -S: see csrc/stalls/reporter.c."""

import os
import sys

sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__)))))

try:
    from forkguard.cli.live_report import main

    main(*sys.argv[1:])
except Exception:  # The ranks then print their own parts.
    sys.exit(1)
