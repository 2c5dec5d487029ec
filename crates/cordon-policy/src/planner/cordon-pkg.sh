#!/usr/bin/env bash
# Asks the broker to add system packages to this run's project.
broker=127.0.0.1/PORT
[[ $1 == add && $# -gt 1 ]] || { echo 'usage: cordon-pkg add NAME...' >&2; exit 2; }
LC_ALL=C names=${*:2}
exec 3<>"/dev/tcp/$broker" || exit
printf 'POST /packages HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s' "${#names}" "$names" >&3
read -r _ status _ <&3
while read -r header <&3 && [[ $header != $'\r' ]]; do :; done
cat <&3 >&2
[[ $status == 200 ]]
