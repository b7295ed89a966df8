#!/bin/sh
# A bundle's bin/forkguard and forkguard-run: starts forkguard on any Python from 3.8, or else
# without one. Variables begin with _fg_, since assigning to one of the job's would change it.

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
_fg_root=$(cd -P "$_fg_root" && pwd) || exit 125
if [ ! -f "$_fg_root/libexec/forkguard" ]; then
    echo "forkguard: this script is outside its bundle: link to it, or move the whole folder" >&2
    exit 125
fi

# Debian's python3-minimal lacks much of the standard library.
_fg_is_usable() {
    FORKGUARD_DISABLE=1 "$1" -I -S -c 'import sys; sys.exit(
        sys.version_info < (3, 8) or not __import__("_json") or not __import__("difflib"))' \
        </dev/null >/dev/null 2>&1
}

case ${FORKGUARD_PYTHON-} in
none) ;;
'')
    for _fg_python in python3 python /usr/bin/python3; do
        if _fg_is_usable "$_fg_python"; then
            exec "$_fg_python" -I -S "$_fg_root/libexec/forkguard" "$@"
        fi
    done
    ;;
*)
    if _fg_is_usable "$FORKGUARD_PYTHON"; then
        exec "$FORKGUARD_PYTHON" -I -S "$_fg_root/libexec/forkguard" "$@"
    fi
    echo "forkguard: FORKGUARD_PYTHON is neither none nor a Python from 3.8" >&2
    exit 125
    ;;
esac
# shellcheck source=forkguard/_bundle/without-python.sh
. "$_fg_root/libexec/without-python.sh"
