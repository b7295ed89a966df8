#!/bin/bash
# Runs a command as a Slurm job, which fails if the command does or if forkguard finds something:
#
#   sbatch --wait -n 2 forkguard.sbatch python train.py
#
# Submit it from a directory that every node can write to.
set -euo pipefail

name=forkguard-$SLURM_JOB_ID
guard=$(forkguard env --out "$name") # Inside eval, a failure would go unnoticed.

status=0
(eval "$guard" && srun "$@") || status=$?

forkguard report "$name" --fail-on warning --format markdown >"$name.md"
exit "$status"
