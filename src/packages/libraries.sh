#!/usr/bin/env bash
# Runs with a new layer in place. Writes its linker's cache, and prints what the programs and
# libraries on standard input miss that only a newer host would have.
set -euo pipefail
ldconfig -X -C ld.so.cache
ldconfig -p -C ld.so.cache >/tmp/known
while read -r file; do
    while read -r first rest; do
        if [[ $rest == *version*"not found"* ]]; then
            echo "$first $rest"
        # One that the host lacks in any version is taken for optional.
        elif [[ $rest == "=> not found" ]] && grep -qF $'\t'"${first%%.so*}.so." /tmp/known && ! grep -qF $'\t'"$first " /tmp/known; then
            echo "$file needs $first, and the host has another version of that"
        fi
    done < <(ldd "$file" 2>&1)
done
