//! One inotify instance, and all the reasons not to trust it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use nix::sys::statfs;

/// Only this kernel changes these. Others can change NFS, FUSE, 9p or virtiofs without an event.
const LOCAL: [statfs::FsType; 6] = [
    statfs::BTRFS_SUPER_MAGIC,
    statfs::EXT4_SUPER_MAGIC,
    statfs::F2FS_SUPER_MAGIC,
    statfs::OVERLAYFS_SUPER_MAGIC,
    statfs::TMPFS_MAGIC,
    statfs::XFS_SUPER_MAGIC,
];
/// One watcher takes at most this part of the user's watches. Editors need theirs.
const SHARE: usize = 8;

/// An entry comes, goes or changes its permissions.
pub const ENTRIES: AddWatchFlags = AddWatchFlags::IN_CREATE
    .union(AddWatchFlags::IN_DELETE)
    .union(AddWatchFlags::IN_MOVE)
    .union(AddWatchFlags::IN_ATTRIB);

/// The host's mounts as they were when this was made.
pub struct MountTable(File);

pub struct Watcher {
    inotify: Inotify,
    mounts: MountTable,
    pub most: usize,
}

impl MountTable {
    pub fn now() -> io::Result<Self> {
        File::open("/proc/self/mounts").map(Self)
    }

    /// It says no only once for each change.
    pub fn is_current(&self) -> bool {
        poll(
            &mut [PollFd::new(self.0.as_fd(), PollFlags::POLLPRI)],
            PollTimeout::ZERO,
        ) == Ok(0)
    }
}

impl Watcher {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            inotify: Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?,
            mounts: MountTable::now()?,
            most: share_of_watches()?,
        })
    }

    pub fn add(&self, path: &Path, events: AddWatchFlags) -> io::Result<WatchDescriptor> {
        let watch = self
            .inotify
            .add_watch(path, events | AddWatchFlags::IN_DONT_FOLLOW)?;
        if !LOCAL.contains(&statfs::statfs(path)?.filesystem_type()) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(watch)
    }

    pub fn remove(&self, watch: WatchDescriptor) {
        // The kernel has already removed that of a deleted folder.
        let _ = self.inotify.rm_watch(watch);
    }

    /// The events since the last call. `None` if they don't tell all that has changed.
    pub fn drain(&self) -> Option<Vec<InotifyEvent>> {
        let mut events = Vec::new();
        loop {
            match self.inotify.read_events() {
                Ok(more) if events.len() < self.most => events.extend(more),
                Err(Errno::EAGAIN) => break,
                _ => return None,
            }
        }
        let has_overflowed = events
            .iter()
            .any(|event| event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW));
        (!has_overflowed && self.mounts.is_current()).then_some(events)
    }
}

pub fn share_of_watches() -> io::Result<usize> {
    let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches")?;
    Ok(limit.trim().parse().unwrap_or(0) / SHARE)
}

pub fn is_absence(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
    )
}
