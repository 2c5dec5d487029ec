//! Single mounts, each held by a descriptor and attached nowhere yet.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags};

use super::sys;
use crate::keeper::KeptMount;
use crate::plan::{Access, Inode, Overlay, Source};
use crate::{OVERLAYS_FORBIDDEN, open_no_follow};

pub const INERT: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV;

/// A link on the way is an error. One at the end is opened itself, so that it can be mounted or
/// mounted on.
pub fn open_without_links(folder: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    open_no_follow(folder, path, OFlags::PATH | OFlags::NOFOLLOW).map(OwnedFd::from)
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
    mount(kind, options, attributes).map(|mount| mount.tree)
}

fn mount(kind: &str, options: &[(&str, &str)], attributes: u64) -> io::Result<KeptMount> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in [("source", kind)].iter().chain(options) {
        match *value {
            "" => rustix::mount::fsconfig_set_flag(&context, *key)?,
            value => rustix::mount::fsconfig_set_string(&context, *key, value)?,
        }
    }
    rustix::mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::from_bits_retain(attributes as u32);
    let tree = rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
    Ok(KeptMount { tree, context })
}

pub fn move_mount(tree: &OwnedFd, target: OwnedFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(tree, "", target, "", flags)?)
}

pub fn overlay(Overlay { lower, upper }: &Overlay) -> io::Result<KeptMount> {
    let lower = lower
        .iter()
        .map(open_source)
        .collect::<io::Result<Vec<_>>>()?;
    let upper = upper.as_ref().map(|(upper, work)| open_upper(upper, work));
    lay(&lower, upper.transpose()?)
}

pub fn open_source(Source { path, inode }: &Source) -> io::Result<OwnedFd> {
    open_planned(path, *inode).map(OwnedFd::from)
}

pub fn open_upper(upper: &Source, work: &Source) -> io::Result<[OwnedFd; 2]> {
    Ok([open_source(upper)?, open_source(work)?])
}

/// Makes an upper layer `name` in the mounted `scratch`, and the kernel's folder beside it.
pub fn scratch_upper(scratch: &OwnedFd, name: &str) -> io::Result<[OwnedFd; 2]> {
    let new_folder = |name: &str| {
        rustix::fs::mkdirat(scratch, name, Mode::from(0o755))?;
        open_without_links(scratch, Path::new(name))
    };
    Ok([new_folder(name)?, new_folder(&format!("{name}.work"))?])
}

/// An overlay of folders that are open.
pub fn lay(lower: &[OwnedFd], upper: Option<[OwnedFd; 2]>) -> io::Result<KeptMount> {
    // Layers are named by their descriptors, from here, because an option can't be longer than 255
    // bytes.
    rustix::process::chdir("/proc/self/fd")?;
    let name = |folder: &OwnedFd| folder.as_raw_fd().to_string();
    let lower = Vec::from_iter(lower.iter().map(name)).join(":");
    let names = upper.as_ref().map(|folders| folders.each_ref().map(name));

    // Without `userxattr`, an unprivileged overlay could not mark a folder as replaced. With an
    // index, which some kernels default to, a layer would be busy until the last sandbox that had
    // it is quite gone.
    let mut options = vec![
        ("lowerdir", lower.as_str()),
        ("userxattr", ""),
        ("index", "off"),
    ];
    if let Some([upper, work]) = &names {
        // Without `volatile`, the end of each run would sync the whole disk.
        options.extend([
            ("upperdir", upper.as_str()),
            ("workdir", work),
            ("volatile", ""),
        ]);
    }
    let mounted = mount("overlay", &options, INERT).map_err(|error| {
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
    if let Some([_, work]) = &upper {
        for made in [
            "work",
            "work/incompat",
            "work/incompat/volatile",
            "work/incompat/volatile/dirty",
        ] {
            let _ = rustix::fs::chmodat(work, made, Mode::RWXU, AtFlags::empty());
        }
    }
    mounted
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
