//! Careful work on plain files.

use std::fs::{DirBuilder, File, Permissions, TryLockError};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::{fs, io};

use walkdir::WalkDir;

use crate::attributes::Attributes;
use crate::paths::Resolved;
use crate::wire::{Context, Result};

/// The sole use of a folder or file, among all cordon processes. It ends with its process at the
/// latest.
pub struct Lock(pub(super) File);

impl Lock {
    pub fn take(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        file.lock().map(|()| Self(file))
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
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let mut pending = vec![folder.to_owned()];
            while let Some(folder) = pending.pop() {
                fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
                let entries = fs::read_dir(folder)?.flatten();
                pending.extend(
                    entries
                        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                        .map(|entry| entry.path()),
                );
            }
            fs::remove_dir_all(folder)
        }
        other => other,
    }
}
