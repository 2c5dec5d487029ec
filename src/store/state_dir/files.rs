//! Careful work on plain files.

use std::ffi::OsStr;
use std::fs::{DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use cordon_policy::paths::Resolved;
use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use rustix::io::Errno;
use walkdir::WalkDir;

use crate::api::{Context, Result};
use crate::attributes::Attributes;

/// The sole use of a folder or file, among all cordon processes. It ends with its process at the
/// latest.
pub struct Lock(pub(in crate::store) File);

impl Lock {
    pub fn take(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        file.lock().map(|()| Self(file))
    }

    /// Others can have it too, but only in this way.
    pub fn share(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        file.lock_shared().map(|()| Self(file))
    }

    /// `None` if someone else keeps it for longer.
    pub fn take_within(path: &Path, patience: Duration) -> io::Result<Option<Self>> {
        let began = Instant::now();
        loop {
            match Self::try_take(path)? {
                None if began.elapsed() < patience => std::thread::sleep(Duration::from_millis(5)),
                other => return Ok(other),
            }
        }
    }

    /// Whether what it is on has not been moved away from `path`.
    pub fn is_at(&self, path: &Path) -> bool {
        let own = self.0.metadata().ok();
        own.is_some_and(|own| cordon_policy::paths::inode(path) == Some((&own).into()))
    }

    /// `None` if someone else has it.
    pub fn try_take(path: &Path) -> io::Result<Option<Self>> {
        let file = File::open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(None),
            other => Ok(other.map(|()| Some(Self(file)))?),
        }
    }
}

/// Replaces a file whole or not at all, through any link to it. Missing folders are made private.
///
/// `mode` is for a new file. One that exists keeps its mode and its attributes.
pub fn write_atomically(path: &Path, content: &str, mode: u32) -> Result<()> {
    let path = Resolved::new(path).path;
    let folder = path.parent().unwrap_or(&path);
    let write = || {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(folder)?;
        match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            old => {
                let old = old?;
                let mode = old.metadata()?.permissions().mode() & 0o777;
                Attributes::of(&old)?.give_to(file.as_file(), mode)?;
            }
        }
        file.write_all(content.as_bytes())?;
        // Synced before it gets its name, and the name afterwards, so that a power cut leaves the
        // old file or the new.
        file.as_file().sync_all()?;
        file.persist(&path)?;
        File::open(folder)?.sync_all()
    };
    write().cannot(format_args!("write {}", path.display()))
}

pub fn disk_usage(folder: &Path) -> u64 {
    let files = WalkDir::new(folder)
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file());
    files
        .filter_map(|file| file.metadata().ok())
        .map(|metadata| metadata.len())
        .sum()
}

/// Removes a tree that a sandbox had its way with, and no longer uses. It follows no link.
pub fn remove_tree(folder: &Path) -> io::Result<()> {
    let (parent, name) = folder
        .parent()
        .zip(folder.file_name())
        .ok_or(io::ErrorKind::InvalidInput)?;
    match File::open(parent) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        parent => remove_at(&parent?, name),
    }
}

/// The same for an entry of `parent`, which can be anything or absent.
pub fn remove_at(parent: &File, name: &OsStr) -> io::Result<()> {
    remove_within(parent, name, None)
}

/// `top` is the folder whose removal this is part of, and how deep in it `parent` lies.
fn remove_within(parent: &File, name: &OsStr, top: Option<(&File, usize)>) -> io::Result<()> {
    /// A run can nest folders until no stack or limit on descriptors would do.
    const MAX_DEPTH: usize = 32;

    match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        Err(Errno::NOENT) => return Ok(()),
        other => return Ok(other?),
    }
    rustix::fs::chmodat(parent, name, Mode::RWXU, AtFlags::empty())?;
    if let Some((top, MAX_DEPTH)) = top {
        return Ok(rustix::fs::renameat(
            parent,
            name,
            top,
            format!("{:016x}", getrandom::u64()?),
        )?);
    }
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = File::from(rustix::fs::openat(parent, name, flags, Mode::empty())?);
    let inner = Some(top.map_or((&folder, 0), |(top, depth)| (top, depth + 1)));
    loop {
        for entry in Dir::read_from(&folder)? {
            match entry?.file_name().to_bytes() {
                b"." | b".." => {}
                name => remove_within(&folder, OsStr::from_bytes(name), inner)?,
            }
        }
        match rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR) {
            // Deep folders have been moved up into it.
            Err(Errno::NOTEMPTY) if top.is_none() => {}
            other => return Ok(other?),
        }
    }
}
