//! Single mounts, each held by a descriptor and attached nowhere yet.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags};

use super::sys;
use crate::OVERLAYS_FORBIDDEN;
use crate::plan::{Access, Inode, Overlay, Source};

pub const INERT: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV;

/// A link on the way is an error. One at the end is opened itself, so that it can be mounted or
/// mounted on.
pub fn open_without_links(folder: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(
        folder,
        path,
        flags,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?)
}

pub fn host_tree(path: &Path, planned: Inode, access: Access) -> io::Result<OwnedFd> {
    let file = open_planned(path, planned)?;
    clone_tree(
        file,
        if access == Access::Write {
            INERT
        } else {
            INERT | MOUNT_ATTR_RDONLY
        },
    )
}

pub fn clone_tree(source: impl AsFd, attributes: u64) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    let tree = rustix::mount::open_tree(source, "", flags)?;
    // Recursively, or a mount beneath a read-only folder would stay writable.
    sys::set_mount_attributes(tree.as_fd(), attributes, true)?;
    Ok(tree)
}

/// An option without a value is a flag.
pub fn new_filesystem(
    kind: &str,
    options: &[(&str, &str)],
    attributes: u64,
) -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in [("source", kind)].iter().chain(options) {
        match *value {
            "" => rustix::mount::fsconfig_set_flag(&context, *key)?,
            value => rustix::mount::fsconfig_set_string(&context, *key, value)?,
        }
    }
    rustix::mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::from_bits_retain(attributes as u32);
    Ok(rustix::mount::fsmount(
        context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        attributes,
    )?)
}

pub fn move_mount(tree: &OwnedFd, target: OwnedFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(tree, "", target, "", flags)?)
}

pub fn overlay(Overlay { lower, upper }: &Overlay) -> io::Result<OwnedFd> {
    // Layers are named by their descriptors, from here, because an option can't be longer than 255
    // bytes.
    rustix::process::chdir("/proc/self/fd")?;
    let mut held = Vec::new();
    let mut name = |Source { path, inode }: &Source| {
        let folder = open_planned(path, *inode)?;
        let name = folder.as_raw_fd().to_string();
        held.push(folder);
        io::Result::Ok(name)
    };
    let lower = lower
        .iter()
        .map(&mut name)
        .collect::<io::Result<Vec<_>>>()?
        .join(":");
    let upper = upper
        .as_ref()
        .map(|(upper, work)| io::Result::Ok((name(upper)?, name(work)?)))
        .transpose()?;

    // Without `userxattr`, an unprivileged overlay could not mark a folder as replaced. With an
    // index, which some kernels default to, a layer would be busy until the last sandbox that had
    // it is quite gone.
    let mut options = vec![
        ("lowerdir", lower.as_str()),
        ("userxattr", ""),
        ("index", "off"),
    ];
    if let Some((upper, work)) = &upper {
        // Without `volatile`, the end of each run would sync the whole disk.
        options.extend([
            ("upperdir", upper.as_str()),
            ("workdir", work),
            ("volatile", ""),
        ]);
    }
    let tree = new_filesystem("overlay", &options, INERT).map_err(|error| {
        // Init has every capability in its namespace, so only the kernel's policy can say this.
        if error.raw_os_error() == Some(libc::EPERM) {
            return io::Error::other(OVERLAYS_FORBIDDEN);
        }
        io::Error::other(format!(
            "the kernel makes no overlay there ({}). It can't if something is mounted inside that \
             folder, or if cordon's state is on a file system such as NFS or another overlay; \
             XDG_STATE_HOME moves the state",
            error.kind()
        ))
    });
    // The kernel leaves these with mode 000, which would stop the user's own `rm -r`, `du` and
    // backups.
    if let Some((_, work)) = &upper {
        for made in [
            "work",
            "work/incompat",
            "work/incompat/volatile",
            "work/incompat/volatile/dirty",
        ] {
            let _ = rustix::fs::chmod(format!("{work}/{made}"), Mode::RWXU);
        }
    }
    tree
}

/// Lays a new folder `changes` in the mounted `scratch` over the host's folder.
pub fn throwaway(
    path: &Path,
    planned: Inode,
    scratch: &OwnedFd,
    changes: &str,
) -> io::Result<OwnedFd> {
    let new_folder = |name: &str| {
        rustix::fs::mkdirat(scratch, name, Mode::from(0o755))?;
        open_without_links(scratch, Path::new(name))
    };
    let lower = open_planned(path, planned)?;
    let upper = new_folder(changes)?;
    let work = new_folder(&format!("{changes}.work"))?;
    let [lower_name, upper_name, work_name] =
        [lower.as_raw_fd(), upper.as_raw_fd(), work.as_raw_fd()]
            .map(|fd| format!("/proc/self/fd/{fd}"));
    let options = [
        ("lowerdir", lower_name.as_str()),
        ("upperdir", &upper_name),
        ("workdir", &work_name),
        ("userxattr", ""),
        ("index", "off"),
    ];
    new_filesystem("overlay", &options, INERT)
}

/// The path is opened anew because a descriptor from another mount namespace can't be mounted.
fn open_planned(path: &Path, planned: Inode) -> io::Result<File> {
    let file = File::from(open_without_links(CWD, path)?);
    // The path may have been replaced since it was planned.
    if Inode::from(&file.metadata()?) != planned {
        return Err(io::Error::other(
            "it was replaced while the sandbox was starting; try again",
        ));
    }
    Ok(file)
}
