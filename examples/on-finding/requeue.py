"""Starts a hung Slurm job again, at most twice: --on-finding "python3 requeue.py"."""

import json
import os
import subprocess
import sys

finding = json.load(sys.stdin)
is_hung = finding["problem"] in ("stall", "fork-deadlock") and finding["severity"] == "error"
if is_hung and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 2:
    subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)
