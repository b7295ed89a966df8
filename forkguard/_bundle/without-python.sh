# shellcheck shell=sh disable=SC2154
# A minimal `forkguard run`, for an image without Python 3.8 or newer. It reads no settings file,
# prints no summary, and always execs. wrapper.sh sets _fg_root and _fg_dropped, then sources this.

# `forkguard bundle` generates this file from _util/launchers.py.
# shellcheck source=/dev/null
. "$_fg_root/libexec/launchers.sh"

_fg_say() {
    printf 'forkguard: %s' "$1" | FORKGUARD_DISABLE=1 tr '\000-\037\177' '?' >&2
    echo >&2
}

_fg_fail() {
    _fg_say "$1"
    exit 125
}

# Runs a function in a subshell with forkguard off, so that an outer run does not record its tools.
_fg_unguarded() (
    export FORKGUARD_DISABLE=1
    "$@"
)

_fg_exec() {
    case $1 in *=*) _fg_dropped= ;; esac # env would take such a command for a variable.
    eval "exec ${_fg_dropped:+env -- $_fg_dropped} \"\$@\""
}

_fg_switch() {
    case $2 in
    1 | [Tt][Rr][Uu][Ee] | [Yy][Ee][Ss] | [Oo][Nn]) return 0 ;;
    '' | 0 | [Ff][Aa][Ll][Ss][Ee] | [Nn][Oo] | [Oo][Ff][Ff]) return 1 ;;
    esac
    _fg_fail "$1: '$2' is neither true nor false"
}

# The rules for ranks and jobs follow _util/ranks.py, which has the reasons. They run in subshells.
_fg_is_in_slurm_script_or_shell() {
    [ -n "${SLURM_JOB_ID-}" ] && [ "${SLURM_PROCID-}" = 0 ] || return
    [ "${SLURM_STEP_ID-4294967290}" != 4294967290 ] || return 0
    task=${SLURM_TASK_PID-$$}
    [ -e "/proc/$task/stat" ] || task=$$
    # shellcheck disable=SC2046 # The fields after the name: state, parent, group, session, terminal.
    set -- $(sed 's/.*) //' "/proc/$task/stat")
    ! grep -qF '.batch]' "/proc/$2/cmdline" || return 0
    [ -n "${SLURM_PTY_PORT-}" ] || return
    ! grep -qF /slurm_script "/proc/$task/cmdline" || return 0
    [ "$5" != 0 ] && { [ "${SLURM_TASK_PID-}" != $$ ] || [ "${SLURM_STEP_NUM_TASKS-}" = 1 ]; }
} 2>/dev/null

_fg_is_set_by_slurm() {
    case $1 in
    PMIX_RANK) case ${PMIX_NAMESPACE-} in slurm.pmix.*) ;; *) false ;; esac ;;
    PMI_RANK) [ -n "${PMI_JOBID-}" ] && [ -z "${MPI_LOCALRANKID-}${FLUX_TASK_RANK-}" ] ;;
    *) [ "$1" = SLURM_PROCID ] ;;
    esac
}

# Prints the first of the named variables that gives this process a rank, as NAME=NUMBER.
_fg_rank_from() {
    for name; do
        eval "number=\${$name-}"
        case $number in '' | *[!0-9]*) continue ;; esac
        [ "$number" -le "$_fg_max_world_size" ] || continue
        [ "$name=${OMPI_MCA_ess-}" != PMIX_RANK=singleton ] || continue
        _fg_is_set_by_slurm "$name" && _fg_is_in_slurm_script_or_shell && continue
        echo "$name=$number" && return
    done
} 2>/dev/null

# $1 holds lists of the form MARKER,NAME,NAME. Takes the first list whose marker variable is set,
# and prints the values of its other variables, joined by dots.
_fg_first_id() {
    for list in $1; do
        eval "[ -n \"\${${list%%,*}-}\" ]" || continue
        id='' IFS=,
        for name in ${list#*,}; do
            eval "id=\$id\${$name:+.\$$name}"
        done
        printf %s "${id#.}" && return
    done
}

# Prints text that is the same in all ranks of the job.
_fg_job_identity() {
    launcher=$PPID
    while tr '\0' '\n' <"/proc/$launcher/environ" | grep -qx "$_fg_own_rank"; do
        launcher=$(sed 's/.*) . //; s/ .*//' "/proc/$launcher/stat")
    done
    ! _fg_is_set_by_slurm PMIX_RANK || unset PMIX_NAMESPACE
    # MPICH sets no job id. Its control port takes the place of Intel MPI's.
    : "${I_MPI_HYDRA_UUID:=$(tr '\0' '\n' <"/proc/$launcher/cmdline" | sed -n '/^--control-port$/{n;p;}')}"
    job=$(
        [ -n "$(_fg_rank_from SLURM_PROCID)" ] || unset SLURM_JOB_ID
        _fg_first_id "$_fg_job_ids"
    )
    [ "${LOCAL_WORLD_SIZE-}" = "${WORLD_SIZE-}" ] || : "${job:=$(_fg_first_id "$_fg_rendezvous_id")}"
    echo "${job:-$(uname -n) $launcher $(sed 's/.*) //' "/proc/$launcher/stat" | cut -d ' ' -f 20)}"
} 2>/dev/null

# BusyBox may lack POSIX's cksum.
_fg_digest() {
    sha256sum | cut -c 1-12
}

_fg_new_run() {
    if [ -n "$_fg_own_rank" ]; then
        echo "job-$(_fg_job_identity | _fg_digest)"
    else
        printf '%s-%06x' "$(date +%Y%m%d-%H%M%S)" $(($$ % 16777216))
    fi
}

_fg_make_directory() {
    umask 077
    mkdir -p "$_fg_out" && [ -w "$_fg_out" ] || return
    job=$(_fg_first_id "$_fg_batch_job_ids" | tr / _ | tail -c 100)
    [ -z "$job" ] || true >>"$_fg_out/.job-$job+$_fg_run"
    [ -z "$_fg_is_default" ] || true >>"$_fg_out/.started"
} 2>/dev/null

# LD_PRELOAD has no quoting, so a path with a space, colon or dollar sign needs a link in a private
# directory. launch/environment.py says why only a rank may use /tmp.
_fg_link_package() {
    runtime=/run/user/$(id -u)
    for links in "${XDG_CACHE_HOME:-${HOME-}/.cache}/forkguard" "${runtime%/user/0}/forkguard" \
        ${_fg_own_rank:+"/tmp/forkguard-$(id -u)"}; do
        case $links in *[\ :\$]* | [!/]*) continue ;; esac
        (umask 077 && mkdir -p "$links")
        [ -n "$(find "$links" -prune -type d -user "$(id -u)" ! -perm -020 ! -perm -002)" ] || continue
        link=$links/$(echo "$_fg_package" | _fg_digest)
        ln -sn "$_fg_package" "$link"
        [ "$(readlink "$link")" = "$_fg_package" ] && echo "$link" && return
    done
    return 1
} 2>/dev/null

# Prints the list $1 without the shim that an outer forkguard put there.
_fg_without_shim() {
    rest=${1:+$1:} kept=
    while [ -n "$rest" ]; do
        case ${rest%%:*} in
        */libforkguard.so) ;;
        *) kept=$kept:${rest%%:*} ;;
        esac
        rest=${rest#*:}
    done
    printf %s "${kept#:}"
}

case ${1-} in
run) shift ;;
-h | --help) FORKGUARD_DISABLE=1 exec cat "$_fg_root/README" ;;
*) _fg_fail "only the command run works without Python 3.8 or newer" ;;
esac

_fg_mode=${FORKGUARD_MODE:-log} _fg_out=${FORKGUARD_OUT-} _fg_workers=${FORKGUARD_WORKERS:-fork}
_fg_stall=${FORKGUARD_STALL_AFTER:-off} _fg_kill=${FORKGUARD_KILL_ON_STALL:-0}
_fg_watch=${FORKGUARD_WATCH:-0} _fg_verbose=${FORKGUARD_VERBOSE:-0} _fg_needs_limit=
while [ $# -gt 0 ]; do
    case $1 in -*) _fg_option=$1 && shift ;; *) break ;; esac
    case $_fg_option in
    --mode=* | --out=* | --workers=* | --stall-after=*)
        set -- "${_fg_option#*=}" "$@"
        _fg_option=${_fg_option%%=*}
        ;;
    esac
    case $_fg_option in
    --) break ;;
    -h | --help) FORKGUARD_DISABLE=1 exec cat "$_fg_root/README" ;;
    --kill-on-stall) _fg_kill=1 _fg_needs_limit=1 && continue ;;
    --watch) _fg_watch=1 && continue ;;
    -v | --verbose) _fg_verbose=1 && continue ;;
    -q | --quiet) continue ;;
    --mode) _fg_mode=${1-} ;;
    --out) _fg_out=${1-} ;;
    --workers) _fg_workers=${1-} ;;
    --stall-after) _fg_stall=${1-} ;;
    *) _fg_fail "without Python 3.8 or newer, run has no option '$_fg_option' (see --help)" ;;
    esac
    [ -n "${1-}" ] || _fg_fail "$_fg_option needs a value"
    shift
done
[ $# -gt 0 ] || _fg_fail "no command given"
if _fg_switch FORKGUARD_DISABLE "${FORKGUARD_DISABLE-}"; then
    _fg_exec "$@"
fi

case $_fg_mode in
log | raise | abort | spawn | fix) ;;
*) _fg_fail "the mode '$_fg_mode' is unknown: choose from log, raise, abort, spawn, fix" ;;
esac
case $_fg_workers in
fork | server) ;;
*) _fg_fail "the workers '$_fg_workers' are unknown: choose from fork, server" ;;
esac
case $_fg_stall in .*) _fg_stall=0$_fg_stall ;; esac
case $_fg_stall in
off) [ -z "$_fg_needs_limit" ] || _fg_fail "--kill-on-stall needs --stall-after SECONDS" ;;
*[!0-9.]* | *.*.* | 0 | 0. | 0.0*) _fg_fail "stall-after: '$_fg_stall' must be at least 0.1 seconds, or off" ;;
esac
_fg_switch FORKGUARD_KILL_ON_STALL "$_fg_kill"
_fg_switch FORKGUARD_WATCH "$_fg_watch"
_fg_switch FORKGUARD_VERBOSE "$_fg_verbose"

# shellcheck disable=SC2086 # A list of names.
_fg_own_rank=$(_fg_unguarded _fg_rank_from ${TORCHELASTIC_RUN_ID:+RANK} $_fg_rank_variables)
_fg_package=$_fg_root/lib/forkguard
case $_fg_package in
*[\ :\$]*)
    _fg_package=$(_fg_unguarded _fg_link_package) ||
        _fg_fail "LD_PRELOAD cannot hold the path '$_fg_root', and no link to it can be made: mount the bundle at a path with no space, colon or dollar sign"
    ;;
esac
if ! _fg_loader_error=$(FORKGUARD_DISABLE=1 LD_PRELOAD=$_fg_package/libforkguard.so /bin/sh -c : 2>&1) ||
    [ -n "$_fg_loader_error" ]; then
    _fg_fail "cannot guard anything here: it needs glibc, and the bundle's own architecture. $_fg_loader_error"
fi

_fg_run='' _fg_is_default=
case $_fg_out in
'~'* | *'$'[A-Za-z_\{]* | *%[uj%]*)
    [ "${_fg_out#/}" != "$_fg_out" ] && [ -d "$_fg_out" ] ||
        _fg_fail "out: cannot expand '$_fg_out' without Python 3.8 or newer: give the full path"
    ;;
esac
case $_fg_out in '' | /*) ;; *) _fg_out=$PWD/$_fg_out ;; esac
if [ -n "$_fg_own_rank" ] || [ "$_fg_out" = "${FORKGUARD_OUT:-none}" ]; then
    _fg_run=${FORKGUARD_RUN-}
fi
case $_fg_run in '' | *[!0-9A-Za-z_-]*) _fg_run=$(_fg_unguarded _fg_new_run) ;; esac
if [ -z "$_fg_out" ]; then
    _fg_out=${XDG_STATE_HOME:-${HOME-}/.local/state}/forkguard/runs/$_fg_run _fg_is_default=1
fi
_fg_unguarded _fg_make_directory ||
    _fg_say "cannot keep records in $_fg_out: choose another directory with --out. The job is still guarded."

_fg_own_preload=$(_fg_without_shim "$(printf %s "${LD_PRELOAD-}" | FORKGUARD_DISABLE=1 tr ' ' :)")
FORKGUARD_LINEAGE=$_fg_empty_lineage
FORKGUARD_ORIGIN=$(FORKGUARD_DISABLE=1 uname -n)
unset FORKGUARD_FROM_FILES FORKGUARD_UNFOLD
export LD_PRELOAD="${_fg_own_preload:+$_fg_own_preload:}$_fg_package/libforkguard.so" \
    FORKGUARD_MODE="$_fg_mode" FORKGUARD_OUT="$_fg_out" FORKGUARD_RUN="$_fg_run" \
    FORKGUARD_WORKERS="$_fg_workers" FORKGUARD_VERBOSE="$_fg_verbose" \
    FORKGUARD_STALL_AFTER="$_fg_stall" FORKGUARD_KILL_ON_STALL="$_fg_kill" \
    FORKGUARD_WATCH="$_fg_watch" FORKGUARD_LINEAGE FORKGUARD_ORIGIN
_fg_exec "$@"
