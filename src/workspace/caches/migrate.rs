//! Brings over the caches of state formats 1 to 3, in which each run added a layer to a stack.
//! All profiles shared that, so it becomes one layer that lies beneath those of all.
//!
//! ```text
//! caches/kept/HASH/about.json
//! caches/kept/HASH/NUMBER/CACHE/    from the oldest. A process that uses one has a lock on it.
//! caches/runs/NUMBER/               where one run wrote, while it had the file `lock` locked
//! ```

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{ABOUT, INHERITED, UPPER, entries, is_opaque, make_folder};
use crate::store::{Lock, remove_tree};

/// A layer that holds this file stands in for all those between itself and the bottom one.
const SQUASHED: &str = "squashed";

/// Leaves what an older process is using for a later call. It needs the caches' turn, which those
/// take too.
pub fn from_stacks(caches: &Path) -> io::Result<()> {
    let is_free = |path: &Path| Lock::try_take(path).is_ok_and(|lock| lock.is_some());
    for stack in entries(&caches.join("kept")) {
        let mut layers: Vec<_> = entries(&stack)
            .filter(|layer| number(layer).is_some())
            .collect();
        layers.sort_by_key(|layer| number(layer));
        if layers.iter().all(|layer| is_free(layer)) {
            let folder = caches
                .join("workspaces")
                .join(stack.file_name().unwrap_or_default());
            flatten(&stack, layers, &folder)?;
        }
    }
    for place in entries(&caches.join("runs")).filter(|place| is_free(&place.join("lock"))) {
        remove_tree(&place)?;
    }
    for emptied in ["kept", "runs"] {
        let _ = fs::remove_dir(caches.join(emptied));
    }
    Ok(())
}

/// Each step leaves what a later call can finish.
fn flatten(stack: &Path, mut layers: Vec<PathBuf>, folder: &Path) -> io::Result<()> {
    if let Some(top) = layers
        .iter()
        .rposition(|layer| layer.join(SQUASHED).exists())
    {
        for superseded in layers.drain(top.min(1)..top) {
            remove_tree(&superseded)?;
        }
    }
    let upper = folder.join(INHERITED).join(UPPER);
    make_folder(&upper)?;
    if !folder.join(ABOUT).exists() {
        let _ = fs::copy(stack.join(ABOUT), folder.join(ABOUT));
    }
    for layer in layers {
        merge(&layer, &upper)?;
    }
    let _ = fs::remove_file(upper.join(SQUASHED));
    remove_tree(stack)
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

fn number(layer: &Path) -> Option<u64> {
    layer.file_name()?.to_str()?.parse().ok()
}
