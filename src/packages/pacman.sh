#!/usr/bin/env bash
# The steps that manager.rs describes, for pacman.
set -euo pipefail
database=/run/database/pacman

pacman() {
    mkdir -p $database /tmp/keyring
    ln -sfn "$(pacman-conf DBPath)/local" $database/local
    # Nobody else is in here, so this is from a pacman that was killed.
    rm -f $database/db.lck
    # gpg wants to write beside the keys.
    find "$(pacman-conf GPGDir)" -maxdepth 1 \( -name 'pubring.*' -o -name trustdb.gpg -o -name gpg.conf \) -exec cp {} /tmp/keyring \;
    pacman-conf | grep -Ev '^(DownloadUser|CacheDir|CheckSpace|IgnorePkg|IgnoreGroup)\b' >/tmp/pacman.conf
    # It downloads only if it takes itself for root.
    fakeroot -- pacman --config /tmp/pacman.conf --dbpath $database --gpgdir /tmp/keyring --cachedir "$PWD" \
        --logfile /dev/null --noconfirm "$@"
}

sources() {
    for repository in $(pacman-conf --repo-list); do
        pacman-conf --repo "$repository" Server | sed -n 1,5p
    done
}

# pacman itself gives a mirror only one chance.
twice() { "$@" || "$@"; }

refresh() { twice pacman --sync --refresh; }

resolve() {
    pacman --query >/tmp/installed
    missing=()
    for name; do
        pacman --deptest -- "$name" >/dev/null || missing+=("$name")
    done
    [[ ${#missing[@]} -gt 0 ]] || return 0
    pacman --sync --needed --print --print-format 'package %n %v' -- "${missing[@]}" >/tmp/plan || {
        cat /tmp/plan >&2
        exit 1
    }
    while read -r word name version; do
        [[ $word != package ]] || echo "$name $version $(awk -v name="$name" '$1 == name { print $2 }' /tmp/installed)"
    done </tmp/plan
}

fetch() { twice pacman --sync --downloadonly --nodeps --nodeps -- "$@"; }

unpack() {
    rm -f -- *.sig
    for archive in *.pkg.tar*; do
        name=$(bsdtar -xOqf "$archive" .PKGINFO | sed -n 's/^pkgname = //p')
        mkdir -p "unpacked/$name/files"
        bsdtar -xf "$archive" --no-same-owner --no-same-permissions -C "unpacked/$name/files"
    done
    chmod -R u+rwX unpacked
}

"$@"
