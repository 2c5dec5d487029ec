//! Takes a doubtful file out of use without deleting it. A run can write all around these paths, so
//! no link is followed.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use cordon_policy::git::MAX_TEXT_BYTES;
use cordon_policy::host;
use cordon_policy::paths::{open_parent, read_plain_file};
use rustix::fs::{CWD, Mode, OFlags, RenameFlags};

/// What was at a path, well enough to put it back.
#[derive(Clone, PartialEq)]
pub enum Saved {
    File {
        content: Vec<u8>,
        mode: u32,
    },
    Link(PathBuf),
    Folder,
    /// Too large, unreadable or no file. It is known by its inode and time of change.
    Other(u64, i64, i64),
}

impl Saved {
    pub fn of(path: &Path) -> Option<Self> {
        let found = host::entry(path).ok()?;
        let file = |content| Self::File {
            content,
            mode: found.mode() & 0o777,
        };
        let saved = match found.file_type() {
            kind if kind.is_dir() => Ok(Self::Folder),
            kind if kind.is_symlink() => host::read_link(path).map(Self::Link),
            kind if kind.is_file() => read_plain_file(CWD, path, MAX_TEXT_BYTES).map(file),
            _ => Err(io::ErrorKind::InvalidInput.into()),
        };
        Some(saved.unwrap_or(Self::Other(found.ino(), found.ctime(), found.ctime_nsec())))
    }

    pub fn content(&self) -> Option<&[u8]> {
        match self {
            Self::File { content, .. } => Some(content),
            _ => None,
        }
    }

    /// Nothing may be at `path`.
    pub fn put_at(&self, path: &Path) -> io::Result<()> {
        let (folder, name) = open_parent(path)?;
        match self {
            Self::File { content, mode } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                File::from(rustix::fs::openat(folder, name, flags, Mode::from(*mode))?)
                    .write_all(content)
            }
            Self::Link(target) => Ok(rustix::fs::symlinkat(target, folder, name)?),
            Self::Folder | Self::Other(..) => Ok(()),
        }
    }
}

/// Renames `path` into `folder`, under a name that git does not know. Returns where it is.
pub fn move_into(folder: &Path, path: &Path) -> io::Result<PathBuf> {
    let place = folder.join(unused_name(path)?);
    let (from, name) = open_parent(path)?;
    let (to, new_name) = open_parent(&place)?;
    // A run can have taken the owner's rights away, to keep its file in place.
    [&from, &to].into_iter().for_each(give_owner_rights);
    rustix::fs::renameat_with(from, name, to, new_name, RenameFlags::NOREPLACE)?;
    Ok(place)
}

/// Keeps a copy of what is at `path` in cordon's state. Returns where it is.
pub fn copy_to_state(
    state_folder: &Path,
    path: &Path,
    mut content: impl Read,
) -> io::Result<PathBuf> {
    let folder = state_folder.join("set-aside");
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)?;
    let place = folder.join(unused_name(path)?);
    let mut copy = File::create_new(&place)?;
    io::copy(&mut content, &mut copy)?;
    copy.sync_all().map(|()| place)
}

/// `folder` may be open only as a path.
pub fn give_owner_rights(folder: &File) {
    if let Ok(found) = folder.metadata()
        && found.is_dir()
        && found.mode() & 0o700 != 0o700
    {
        let itself = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(folder));
        let _ = fs::set_permissions(itself, Permissions::from_mode(found.mode() | 0o700));
    }
}

fn unused_name(path: &Path) -> io::Result<String> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = &name[..name.floor_char_boundary(100)];
    Ok(format!("{name}.set-aside-{:08x}", getrandom::u32()?))
}
