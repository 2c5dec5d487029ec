//! Careful work on plain files.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use walkdir::WalkDir;

use crate::policy::Resolved;
use crate::wire::{Context, Result};

/// Replaces a file whole or not at all, through any link to it. Missing folders are made private.
pub fn write_atomically(path: &Path, content: &str, mode: u32) -> Result<()> {
    let path = Resolved::new(path).path;
    let draft = path.with_added_extension(format!("{}.new", std::process::id()));
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path))?;
        let mut file = File::options().write(true).create_new(true).mode(mode).open(&draft)?;
        file.write_all(content.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, &path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft))).cannot(format_args!("write {}", path.display()))
}

pub fn disk_usage(folder: &Path) -> u64 {
    let files = WalkDir::new(folder).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    files.filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum()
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
                    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
                );
            }
            fs::remove_dir_all(folder)
        }
        other => other,
    }
}
