#!/bin/bash
# Runs in the guest, beside cordon, the benchmark and bwrap: a short run on cgroup v2.
set -euo pipefail
chmod -R a+rX /job
install bwrap /usr/bin/bwrap
loginctl enable-linger tester
systemctl start user@1000
# Each `cordon run` then asks the user's systemd for a scope, as it does from a login shell.
setpriv --reuid tester --regid tester --init-groups \
    env TMPDIR=/var/tmp CORDON_BENCH_DIVISOR=10 CORDON_TEST_BINARY=/job/cordon ./speed cold home load
