#!/usr/bin/env bash
# The steps that manager.rs describes, for apt.
set -euo pipefail
cat >/tmp/apt.conf <<END
#clear APT::Update;
#clear DPkg;
Dir::State::lists "/run/database/apt";
Dir::Cache "/tmp";
Dir::Cache::pkgcache "";
Dir::Cache::srcpkgcache "";
Debug::NoLocking "true";
APT::Sandbox::User "$USER";
APT::Cmd::Pattern-Only "true";
APT::Get::AllowUnauthenticated "false";
Acquire::AllowInsecureRepositories "false";
Acquire::AllowDowngradeToInsecureRepositories "false";
Acquire::Languages "none";
Acquire::Retries "1";
END
apt() { apt-get --quiet --config-file /tmp/apt.conf "$@"; }

sources() {
    mkdir -p /run/database/apt/partial
    # shellcheck disable=SC2016 # apt fills that in.
    apt indextargets --no-release-info --format '$(REPO_URI)'
    apt-config dump --format '%v%n' Acquire::http::Proxy Acquire::https::Proxy
}

refresh() { apt update --error-on=any; }

resolve() {
    apt install --simulate --no-install-recommends --no-remove --no-upgrade -- "$@" >/tmp/plan || {
        sed -n '/unmet dependencies/,$p' /tmp/plan >&2
        exit 1
    }
    sed -En 's/^Inst (\S+) (\[(\S+)\] )?\((\S+) .*/\1 \4 \3/p' /tmp/plan
}

fetch() { apt download -- "$@"; }

unpack() {
    for archive in *.deb; do
        name=$(dpkg-deb --field "$archive" Package)
        mkdir -p "unpacked/$name/files"
        dpkg-deb --fsys-tarfile "$archive" | tar -x --no-same-owner --no-same-permissions -C "unpacked/$name/files"
        dpkg-deb --info "$archive" postinst >"unpacked/$name/script" 2>/dev/null || true
    done
    chmod -R u+rwX unpacked
}

"$@"
