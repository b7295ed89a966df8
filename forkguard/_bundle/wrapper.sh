#!/bin/sh
# A bundle's bin/forkguard and forkguard-run: starts forkguard on Python 3.8 or newer, or else
# without Python. Variables begin with _fg_, so that no assignment changes one of the job's.

# Read the signal masks first: dash clears the blocked mask when it waits for a child.
_fg_ignored='' _fg_blocked=''
while IFS=' 	' command read -r _fg_name _fg_value; do
    case $_fg_name in SigIgn:) _fg_ignored=$_fg_value ;; SigBlk:) _fg_blocked=$_fg_value ;; esac
done 2>/dev/null </proc/$$/status

# dash drops variables whose names are not identifiers, such as bash's exported functions. Keep them
# here as quoted words, each NAME=value.
_fg_dropped=
[ -n "${BASH_VERSION-}" ] || _fg_dropped=$(FORKGUARD_DISABLE=1 LC_ALL=C sed -z \
    "/^[A-Za-z_][A-Za-z0-9_]*=/d; /^[^=][^=]*=/!d; s/'/'\\\\''/g; s/.*/'&' /" /proc/$$/environ 2>/dev/null)

_fg_self=$0
case $_fg_self in /*) ;; *) _fg_self=$PWD/$_fg_self ;; esac
while [ -L "$_fg_self" ]; do
    _fg_link=$(FORKGUARD_DISABLE=1 readlink "$_fg_self") || exit 125
    case $_fg_link in
    /*) _fg_self=$_fg_link ;;
    *) _fg_self=${_fg_self%/*}/$_fg_link ;;
    esac
done
if [ "${_fg_self##*/}" = forkguard-run ]; then
    _fg_root=${_fg_self%/*}/
    set -- run "$@"
else
    _fg_root=${_fg_self%/*}/..
fi
_fg_root=$(command cd -P "$_fg_root" && command pwd) || exit 125
if [ ! -f "$_fg_root/libexec/forkguard" ]; then
    echo "forkguard: this script is outside its bundle: link to it, or move the whole folder" >&2
    exit 125
fi

# Prints the real interpreter, since a version manager's shim script would change the job's PATH.
# The imports reject Debian's python3-minimal, which lacks much of the standard library.
_fg_find_usable() {
    PYTHONEXECUTABLE='' FORKGUARD_DISABLE=1 "$1" -I -S -c 'import sys, os, _json, difflib
assert sys.version_info >= (3, 8); os.write(1, os.fsencode(sys.executable))' </dev/null 2>/dev/null
}

_fg_export_numbered() {
    while [ $# -gt 0 ]; do
        export "FORKGUARD_DROPPED_$#=$1"
        shift
    done
}

_fg_start() {
    eval "_fg_export_numbered $_fg_dropped"
    exec "$_fg_python" -I -S "-Xignored_signals=$_fg_ignored" "-Xblocked_signals=$_fg_blocked" \
        "$_fg_root/libexec/forkguard" "$@"
}

case ${FORKGUARD_PYTHON-} in
none) ;;
'')
    for _fg_name in python3 python /usr/bin/python3; do
        _fg_python=$(_fg_find_usable "$_fg_name") && _fg_start "$@"
    done
    ;;
*)
    _fg_python=$(_fg_find_usable "$FORKGUARD_PYTHON") && _fg_start "$@"
    echo "forkguard: FORKGUARD_PYTHON must be a Python 3.8 or newer, or the word none" >&2
    exit 125
    ;;
esac
# shellcheck source=forkguard/_bundle/without-python.sh
. "$_fg_root/libexec/without-python.sh"
