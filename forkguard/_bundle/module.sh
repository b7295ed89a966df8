# shellcheck shell=bash
# The module files source this, and note the variables that it sets so that unloading removes them.
eval "$("${BASH_SOURCE[0]%/*}/../bin/forkguard" env --per-job)"
