//! Finds the cgroup that cordon was given: a delegated one, a scope from systemd, or v1
//! controllers.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{Access as Permission, access};

use super::{Cgroups, Folders, set, systemd};
use crate::error::{Context, Error, Result};

const MOUNT_POINT: &str = "/sys/fs/cgroup";
/// The leaf that holds cordon's own processes. systemd's `DelegateSubgroup=` can start it there.
const LEAF: &str = "supervisor";

impl Cgroups {
    /// The error says why there is none.
    pub fn discover() -> Result<Self> {
        let unified = Path::new(MOUNT_POINT).join("cgroup.controllers").exists();
        let folders = if unified { v2() } else { v1() };
        folders.map(Self)
    }
}

fn v2() -> Result<Folders> {
    let own = own_folder()?;
    if let Some(parent) = own
        .parent()
        .filter(|parent| own.ends_with(LEAF) && is_given(parent))
    {
        return enable_controllers(parent);
    }
    let own = if is_given(&own) && is_alone(&own) {
        own
    } else {
        systemd::enter_delegated_scope(own_folder)?
    };
    // A cgroup that hands controllers down can't hold processes itself.
    let leaf = own.join(LEAF);
    fs::create_dir_all(&leaf).cannot(format_args!("create the cgroup {}", leaf.display()))?;
    set(&leaf, "cgroup.procs", 0)?;
    enable_controllers(&own)
}

/// Under systemd, being able to write a cgroup is not enough: it must be marked as delegated.
fn is_given(folder: &Path) -> bool {
    let marked = |name| rustix::fs::getxattr(folder, name, &mut [0_u8; 1]).is_ok();
    is_writable(folder)
        && (!systemd::is_running() || marked("user.delegate") || marked("trusted.delegate"))
}

fn is_alone(folder: &Path) -> bool {
    fs::read_to_string(folder.join("cgroup.procs"))
        .is_ok_and(|pids| pids.trim() == std::process::id().to_string())
}

fn enable_controllers(folder: &Path) -> Result<Folders> {
    set(folder, "cgroup.subtree_control", "+memory +pids")?;
    // Not every system delegates this one. A run that needs it is refused then.
    let _ = set(folder, "cgroup.subtree_control", "+cpu");
    Ok(Folders::V2(folder.to_owned()))
}

fn v1() -> Result<Folders> {
    let table = own_cgroups()?;
    let writable = |controller| match folder_in(&table, controller)? {
        folder if is_writable(&folder) => Ok(folder),
        _ => Err(Error::new(format_args!(
            "this user can't write its cgroup v1 {controller} controller"
        ))),
    };
    Ok(Folders::V1 {
        memory: writable("memory")?,
        pids: writable("pids")?,
        cpu: writable("cpu").ok(),
        inherited: ["cpu", "cpuacct", "cpuset"]
            .into_iter()
            .filter_map(|name| {
                Some((
                    name.to_owned(),
                    folder_in(&table, name).ok()?.canonicalize().ok()?,
                ))
            })
            .collect(),
    })
}

fn own_cgroups() -> Result<String> {
    fs::read_to_string("/proc/self/cgroup").cannot("read /proc/self/cgroup")
}

/// This process's cgroup in the v2 hierarchy, which has an empty name.
fn own_folder() -> Result<PathBuf> {
    folder_in(&own_cgroups()?, "")
}

fn folder_in(table: &str, controller: &str) -> Result<PathBuf> {
    let folder = table.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let listed = controllers.split(',').any(|name| name == controller);
        listed.then(|| Path::new(MOUNT_POINT).join(controller).join(path))
    });
    folder.ok_or_else(|| Error::new(format_args!("this machine has no {controller} cgroup")))
}

fn is_writable(folder: &Path) -> bool {
    access(folder, Permission::WRITE_OK).is_ok()
}
