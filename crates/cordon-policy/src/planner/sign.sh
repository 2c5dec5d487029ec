#!/usr/bin/env bash
# Stands in for gpg when git signs. A run has no key, so the broker is asked for the signature.
broker=127.0.0.1/PORT
[[ " $* " == *" -bsau "* ]] || exec gpg "$@"
LC_ALL=C
IFS= read -rd '' object
exec 3<>"/dev/tcp/$broker" || exit
printf 'POST /sign HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s' "${#object}" "$object" >&3
read -r _ status _ <&3
while read -r header <&3 && [[ $header != $'\r' ]]; do :; done
[[ $status == 200 ]] || { cat <&3 >&2; exit 1; }
cat <&3
printf '\n[GNUPG:] SIG_CREATED \n' >&2
