# shellcheck shell=bash
# The module files source this, and note the variables that it sets so that unloading removes them.
# They add to LD_PRELOAD themselves, since Lmod hides the user's from us, and print our complaints.
_fg_said=$({ "${BASH_SOURCE[0]%/*}/../bin/forkguard" env --per-job | sed '/^export LD_PRELOAD=/d; s/^/+/'; } 2>&1)
eval "$(sed -n 's/^+//p' <<<"$_fg_said")"
FORKGUARD_MODULE_SAYS=$(sed '/^+/d' <<<"$_fg_said" | tr '\n' ' ')
[ -z "${FORKGUARD_MODULE_SAYS// /}" ] || export FORKGUARD_MODULE_SAYS
