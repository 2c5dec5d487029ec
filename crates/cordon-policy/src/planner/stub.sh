#!/bin/sh
# Stands in for a stub that runs `mise use` and then the tool. In a sandbox, mise can install
# nothing, so such a stub would fail, or find itself on the PATH again and again.
name=${0##*/}
if [ "${CORDON_STUB-}" != "$name" ]; then
    program=$(mise which "$name" 2>/dev/null) && [ -x "$program" ] && exec "$program" "$@"
    set -f
    IFS=:
    for folder in $PATH; do
        program=$folder/$name
        if [ "$program" = "$0" ] || [ ! -f "$program" ] || [ ! -x "$program" ]; then
            continue
        fi
        # A shim would lead back here, since mise has no such tool.
        case $(readlink -f "$program") in */mise) continue ;; esac
        head -c 4096 "$program" | grep -aq 'mise use' || exec "$program" "$@"
        stub=${stub-$program}
    done
    # It may know another way, so it gets one try.
    [ -z "${stub-}" ] || CORDON_STUB=$name exec "$stub" "$@"
fi
echo "$name is not installed, and its stub can't install it in a sandbox; run $name once on the host" >&2
exit 127
