//! The stack of layers in one workspace's cache. Whoever changes it must have the caches' turn.

use std::fs::Permissions;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::XattrFlags;

use crate::store::{Lock, remove_tree};

/// The names of this many fit in the overlay's options.
const MAX_LAYERS: usize = 32;
/// A layer that holds this file stands in for all those between itself and the bottom one.
const SQUASHED: &str = "squashed";
const OPAQUE: &str = "user.overlay.opaque";

/// The newest first.
pub fn all(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut layers = Vec::new();
    for entry in fs::read_dir(folder)? {
        layers.extend(Some(entry?.path()).filter(|path| number(path).is_some()));
    }
    layers.sort_by_key(|layer| std::cmp::Reverse(number(layer)));
    Ok(layers)
}

/// Those that a new run gets, the newest first.
pub fn live(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut layers = all(folder)?;
    layers.drain(superseded(&layers));
    Ok(layers)
}

fn superseded(layers: &[PathBuf]) -> Range<usize> {
    let bottom = layers.len().saturating_sub(1);
    let squashed = layers
        .iter()
        .position(|layer| layer.join(SQUASHED).exists());
    squashed.map_or(bottom, |position| bottom.min(position + 1))..bottom
}

/// The top of the stack, down to the first layer that a run has pinned. The newest first.
pub fn unpinned(folder: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(all(folder)?
        .into_iter()
        .take_while(|layer| is_free(layer))
        .collect())
}

pub fn push(folder: &Path, upper: &Path) -> io::Result<()> {
    put_on_top(folder, upper)?;
    let layers = all(folder)?;
    let mut is_merge_safe = true;
    for layer in &layers[superseded(&layers)] {
        if is_free(layer) {
            remove_tree(layer)?
        } else {
            is_merge_safe = false
        }
    }
    // Nothing is merged into a superseded layer, even if its last run has ended just now.
    let mut top = unpinned(folder)?;
    if !is_merge_safe {
        top.truncate(superseded(&layers).start);
    }
    top.windows(2)
        .try_for_each(|pair| merge(&pair[0], &pair[1]))?;

    let layers = live(folder)?;
    if layers.len() >= MAX_LAYERS {
        // The bottom layer is left out, since it holds the bulk of a cache that has been in use for
        // long.
        squash(folder, &layers[..layers.len() - 1])?;
    }
    Ok(())
}

fn put_on_top(folder: &Path, layer: &Path) -> io::Result<()> {
    let next = all(folder)?
        .first()
        .and_then(|top| number(top))
        .map_or(0, |top| top + 1);
    fs::rename(layer, folder.join(next.to_string()))
}

fn is_free(layer: &Path) -> bool {
    Lock::try_take(layer).is_ok_and(|lock| lock.is_some())
}

/// Adds a layer that shows what `layers` show together, and leaves those as they are for the runs
/// that use them.
fn squash(folder: &Path, layers: &[PathBuf]) -> io::Result<()> {
    let sum = folder.join("sum");
    let copy = folder.join("copy");
    // A crash may have left them.
    remove_tree(&sum)?;
    remove_tree(&copy)?;
    fs::create_dir(&sum)?;
    for layer in layers.iter().rev() {
        link_tree(layer, &copy)?;
        merge(&copy, &sum)?;
    }
    fs::write(sum.join(SQUASHED), "")?;
    put_on_top(folder, &sum)
}

/// Copies the folders of `from`, and makes a hard link to everything else. No link is followed.
fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    let mut pending = vec![(from.to_owned(), to.to_owned())];
    while let Some((from, to)) = pending.pop() {
        open_up(&from)?;
        fs::create_dir(&to)?;
        if is_opaque(&from) {
            rustix::fs::lsetxattr(&to, OPAQUE, b"y", XattrFlags::empty())?;
        }
        for entry in fs::read_dir(&from)? {
            let entry = entry?;
            let place = to.join(entry.file_name());
            let kind = entry.file_type()?;
            if kind.is_dir() {
                pending.push((entry.path(), place));
            } else {
                fs::hard_link(entry.path(), place)?;
            }
        }
    }
    Ok(())
}

/// Moves what `newer` holds into `older`, and removes it. The two together show the same at every
/// step, so a crash does no harm. Runs have written both, so no link is followed.
fn merge(newer: &Path, older: &Path) -> io::Result<()> {
    let mut pending = vec![(newer.to_owned(), older.to_owned())];
    while let Some((newer, older)) = pending.pop() {
        // Go makes its folders read-only.
        [&newer, &older]
            .into_iter()
            .try_for_each(|folder| open_up(folder))?;
        for entry in fs::read_dir(&newer)?.collect::<io::Result<Vec<_>>>()? {
            let from = entry.path();
            let to = older.join(entry.file_name());
            let is_folder = entry.file_type()?.is_dir();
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
    rustix::fs::lgetxattr(folder, OPAQUE, &mut value).is_ok() && value == *b"y"
}

fn number(layer: &Path) -> Option<u64> {
    layer.file_name()?.to_str()?.parse().ok()
}
