"""Which batch job this process is in. _bundle/without-python.sh agrees."""

from __future__ import annotations

import os

# The variable that shows a scheduler's job, with those that tell its jobs apart. A scheduler that
# can run inside another's job comes before it.
_JOB_VARIABLES = {
    "FLUX_ENCLOSING_ID": ("FLUX_ENCLOSING_ID",),
    "SLURM_JOB_ID": ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
    "PBS_JOBID": ("PBS_JOBID",),
    "LSB_JOBID": ("LSB_JOBID", "LSB_JOBINDEX"),
    "SGE_TASK_ID": ("JOB_ID", "SGE_TASK_ID"),
    "COBALT_JOBID": ("COBALT_JOBID",),
    "OAR_JOB_ID": ("OAR_JOB_ID",),
    "PJM_JOBID": ("PJM_JOBID",),
    "AWS_BATCH_JOB_ID": ("AWS_BATCH_JOB_ID",),
    "_CONDOR_JOB_AD": ("_CONDOR_JOB_AD",),
}
_LONGEST_ID = 100


def batch_job() -> str | None:
    """Return the job's id, fit for a file's name: "101", or "101.3" for a task of an array."""
    for telltale, variables in _JOB_VARIABLES.items():
        if os.environ.get(telltale):
            values = filter(None, map(os.environ.get, variables))
            return ".".join(values).replace("/", "_")[-_LONGEST_ID:]
    return None
