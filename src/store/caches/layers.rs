//! The stack of layers in one workspace's cache. Whoever changes it must have the caches' turn.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::store::{Lock, remove_tree};

/// The names of this many fit in the overlay's options. Further downloads are not kept until a run has ended.
const MAX_LAYERS: usize = 32;

/// The newest first.
pub fn all(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut layers = Vec::new();
    for entry in fs::read_dir(folder)? {
        layers.extend(Some(entry?.path()).filter(|path| number(path).is_some()));
    }
    layers.sort_by_key(|layer| std::cmp::Reverse(number(layer)));
    Ok(layers)
}

/// The newest first. A run pins all that there are when it starts, so these are the top of the stack.
pub fn unpinned(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let is_free = |layer: &PathBuf| Lock::try_take(layer).is_ok_and(|lock| lock.is_some());
    Ok(all(folder)?.into_iter().take_while(is_free).collect())
}

pub fn push(folder: &Path, upper: &Path) -> io::Result<()> {
    let layers = all(folder)?;
    if layers.len() >= MAX_LAYERS && unpinned(folder)?.is_empty() {
        return Err(io::Error::other("too many runs are using its layers"));
    }
    let next = layers.first().and_then(|top| number(top)).map_or(0, |top| top + 1);
    fs::rename(upper, folder.join(next.to_string()))?;
    unpinned(folder)?.windows(2).try_for_each(|pair| merge(&pair[0], &pair[1]))
}

/// Moves what `newer` holds into `older`, and removes it. The two together show the same at every step, so a
/// crash does no harm. Runs have written both, so no link is followed.
fn merge(newer: &Path, older: &Path) -> io::Result<()> {
    let mut pending = vec![(newer.to_owned(), older.to_owned())];
    while let Some((newer, older)) = pending.pop() {
        // Go makes its folders read-only.
        [&newer, &older].into_iter().try_for_each(|folder| open_up(folder))?;
        for entry in fs::read_dir(&newer)?.collect::<io::Result<Vec<_>>>()? {
            let (from, to, is_folder) = (entry.path(), older.join(entry.file_name()), entry.file_type()?.is_dir());
            if is_folder {
                open_up(&from)?;
            }
            match fs::symlink_metadata(&to) {
                Ok(there) if there.is_dir() && is_folder && !is_opaque(&from) => {
                    pending.push((from, to));
                    continue;
                }
                Ok(there) if there.is_dir() => remove_tree(&to)?,
                Ok(_) if is_folder => fs::remove_file(&to)?,
                _ => {}
            }
            fs::rename(from, to)?;
        }
    }
    remove_tree(newer)
}

fn open_up(folder: &Path) -> io::Result<()> {
    match fs::symlink_metadata(folder)?.permissions().mode() {
        mode if mode & 0o700 == 0o700 => Ok(()),
        mode => fs::set_permissions(folder, Permissions::from_mode(mode | 0o700)),
    }
}

/// Whether the folder replaces those beneath it, instead of being merged with them.
fn is_opaque(folder: &Path) -> bool {
    let mut value = [0];
    rustix::fs::lgetxattr(folder, "user.overlay.opaque", &mut value).is_ok() && value == *b"y"
}

fn number(layer: &Path) -> Option<u64> {
    layer.file_name()?.to_str()?.parse().ok()
}
