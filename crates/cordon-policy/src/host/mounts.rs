//! The host's mounts. No inotify event tells of a change to them.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::PathBuf;

use procfs_core::{FromRead, MountEntry};
use rustix::event::{PollFd, PollFlags, poll};

/// Only this kernel changes these. Others can change NFS, FUSE, 9p or virtiofs without an event.
const LOCAL: [&str; 12] = [
    "autofs", "btrfs", "devtmpfs", "erofs", "ext3", "ext4", "f2fs", "overlay", "rootfs",
    "squashfs", "tmpfs", "xfs",
];

/// The mounts as they were when this was made.
pub struct MountTable(File);

impl MountTable {
    pub fn now() -> io::Result<Self> {
        File::open("/proc/self/mounts").map(Self)
    }

    /// It says no only once for each change.
    pub fn is_current(&self) -> bool {
        let mut table = [PollFd::new(&self.0, PollFlags::PRI)];
        poll(&mut table, Some(&Default::default())) == Ok(0)
    }

    /// The mount points beneath which files can change without an event, each with its type.
    pub fn unwatchable(&self) -> io::Result<HashMap<PathBuf, String>> {
        let all = Vec::<MountEntry>::from_read(&self.0).map_err(io::Error::other)?;
        let others = all
            .into_iter()
            .filter(|mount| !LOCAL.contains(&mount.fs_vfstype.as_str()));
        // procfs-core undoes the kernel's other escapes, but not this one.
        Ok(others
            .map(|mount| (mount.fs_file.replace(r"\040", " ").into(), mount.fs_vfstype))
            .collect())
    }
}
