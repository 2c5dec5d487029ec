#!/bin/bash
# Runs in the guest, beside the built tests: on Btrfs a view copies no data, and review works on an older kernel.
set -euo pipefail
chmod -R a+rX /job
truncate -s 1G /var/tmp/disk
mkfs.btrfs --quiet /var/tmp/disk
mount -o loop /var/tmp/disk /mnt
# As on many systems, the projects and the state are on different subvolumes, where no hard link reaches.
btrfs -q subvolume create /mnt/Work
chown tester /mnt /mnt/Work
as_tester() { setpriv --reuid tester --regid tester --init-groups env -i HOME=/mnt PATH=/usr/bin:/bin "$@"; }
used() { sync -f /mnt; btrfs filesystem df --raw /mnt | sed -n 's/^Data.*used=//p'; }

# shellcheck disable=SC2016 # The inner shell expands it.
as_tester sh -ec 'git init -q /mnt/Work/app; cd /mnt/Work/app; mkdir out; echo out > .gitignore
    for n in 1 2 3 4 5 6 7 8; do head -c 1000001 /dev/urandom > file$n; done; head -c 51000000 /dev/urandom > out/bulk'
cd /mnt/Work/app
before=$(used)
as_tester /job/cordon run --review sh -ec 'test -s file8 -a -s out/bulk; touch pending'
added=$(($(used) - before))
echo "a view of 59 MB has added $added bytes of data"
[ "$added" -lt 1000000 ]

# The control: a real copy does show.
cp --reflink=never file1 file2 /mnt
[ $(($(used) - before)) -gt 2000000 ]

cd /job
as_tester CORDON_TEST_BINARY=/job/cordon CORDON_TEST_PROBE=/job/probe ./integration --quiet \
    frozen::a_view_shows frozen::everyday frozen::bulk_is frozen::times displaced::a_file_that_newly
