#!/bin/bash
# Runs in the guest, beside the built tests: each way in which cordon gets a cgroup v2, on an older kernel.
set -euo pipefail
chmod -R a+rX /job
tests=(env CORDON_TEST_BINARY=/job/cordon CORDON_TEST_PROBE=/job/probe)
as_tester=(setpriv --reuid tester --regid tester --init-groups)

echo "-- an ordinary user without a systemd of their own is refused limits"
"${as_tester[@]}" "${tests[@]}" CORDON_TEST_CGROUP=no ./integration --quiet limits::a_command

echo "-- an ordinary user gets a scope from their systemd"
loginctl enable-linger tester
systemctl start user@1000
"${as_tester[@]}" "${tests[@]}" CORDON_TEST_CGROUP=yes ./integration --quiet \
    limits:: confinement:: git::a_linked run::files lifetime::a_signal lifetime::a_cancel lifetime::a_killed warm::a_warm_sandbox_counts \
    detached::it_outlasts

echo "-- root gets a scope from the system's"
"${tests[@]}" CORDON_TEST_CGROUP=yes ./integration --quiet limits::a_command confinement::the_secrets

systemctl stop user@1000
for subgroup in "" supervisor; do
    echo "-- a service uses the cgroup that is delegated to it (DelegateSubgroup=$subgroup)"
    result=$(systemd-run --quiet --pipe --wait --collect --uid tester --working-directory /home/tester \
        -p Delegate=yes ${subgroup:+-p "DelegateSubgroup=$subgroup"} \
        /job/cordon run --json --memory 32M --cpus 1 --read /job /job/probe touch-megabytes 128) || true
    grep -o '"state":"out_of_memory"' <<<"$result" || { echo "$result"; exit 1; }
done
