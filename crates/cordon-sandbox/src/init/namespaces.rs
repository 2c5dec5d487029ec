//! Which namespaces a sandbox gets, and who the caller is inside them.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;

use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, Uid};

use crate::error::{Context, Error, Result};

/// A process can't enter a new PID namespace by itself, and needs the user namespace to make one.
pub const AT_CLONE: CloneFlags = CloneFlags::CLONE_NEWUSER.union(CloneFlags::CLONE_NEWPID);

/// The caller's ids. They must be read before the clone: an unmapped process is `nobody`.
#[derive(Clone, Copy)]
pub struct User(Uid, Gid);

impl User {
    pub fn current() -> Self {
        Self(Uid::effective(), Gid::effective())
    }
}

/// Init makes these itself, which keeps the slow ones off the launcher's one thread.
pub fn enter(user: User) -> Result<()> {
    enter_for_mounts(user)?;
    unshare(CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS)
        .cannot("create the sandbox's namespaces")
        .map_err(explain)
}

/// Maps the caller to itself and no one else, then leaves the host's mount namespace.
pub fn enter_for_mounts(User(uid, gid): User) -> Result<()> {
    let map = || {
        // The kernel takes a group map from an unprivileged process only once setgroups is denied.
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))
    };
    map()
        .cannot("map the user into a user namespace")
        .map_err(explain)?;
    unshare(CloneFlags::CLONE_NEWNS)
        .cannot("create the sandbox's namespaces")
        .map_err(explain)
}

/// Its root is the cgroup that the process is in, so this comes after joining the sandbox's.
pub fn enter_cgroup() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWCGROUP).cannot("create a cgroup namespace")
}

/// What the supervisor needs to look into this sandbox, and to cover paths in it: its user
/// namespace, its mount namespace and its root.
pub fn way_in() -> io::Result<[OwnedFd; 3]> {
    let open = |path| File::open(path).map(OwnedFd::from);
    Ok([
        open("/proc/self/ns/user")?,
        open("/proc/self/ns/mnt")?,
        open("/")?,
    ])
}

/// Adds the setting that is to blame when namespaces are refused or powerless.
pub fn explain(error: Error) -> Error {
    let is = |setting: &str, value: &str| {
        fs::read_to_string(format!("/proc/sys/{setting}")).is_ok_and(|text| text.trim() == value)
    };
    let error = Error::new(error);
    if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        let program = std::env::current_exe().unwrap_or_else(|_| "/usr/bin/cordon".into());
        let profile =
            format!("abi <abi/4.0>, profile cordon {program:?} flags=(unconfined) {{ userns, }}");
        Error::new(format_args!(
            "{error}; AppArmor restricts user namespaces on this machine"
        ))
        .fix(format_args!(
            "echo {} | sudo tee /etc/apparmor.d/cordon && sudo apparmor_parser -r \
                 /etc/apparmor.d/cordon",
            shlex::try_quote(&profile).unwrap_or_default()
        ))
    } else if is("kernel/unprivileged_userns_clone", "0") {
        error.fix("sudo sysctl kernel.unprivileged_userns_clone=1")
    } else if is("user/max_user_namespaces", "0") {
        error.fix("sudo sysctl user.max_user_namespaces=15000")
    } else {
        error.fix(
            "run cordon where it may create namespaces: not in a container, a chroot or another \
             sandbox that forbids them",
        )
    }
}
