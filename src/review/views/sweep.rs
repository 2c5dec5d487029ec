//! Removes the content that no view needs, and what has been kept for workspaces that are idle.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::migrate;
use super::view::{BASE, load};
use crate::api::text::name_for;
use crate::store::{Store, remove_tree};
use crate::workspace::snapshot::{Hash, Objects, Snapshots, unless_absent};

pub(super) const SNAPSHOT: &str = "snapshot";
pub(super) const SPARE: &str = "spare";
/// Its time says when the last sweep was.
const SWEPT: &str = "swept";
const INTERVAL: Duration = Duration::from_secs(3600);
const IDLE_TIME: Duration = Duration::from_secs(7 * 24 * 3600);

pub(super) fn workspace_folder(store: &Store, workspace: &Path) -> PathBuf {
    store.workspaces_folder().join(name_for(workspace))
}

/// It does nothing if it has been done lately, unless the disk is nearly full. It can block.
pub fn sweep(store: &Store) {
    let age = age_of(&store.workspaces_folder().join(SWEPT));
    if age.is_none_or(|age| age > INTERVAL) || is_short_of_space(store) {
        sweep_now(store);
    }
}

pub(super) fn sweep_now(store: &Store) {
    match Objects::sweep(&store.objects_folder(), || needed(store)) {
        Ok(true) => drop(fs::write(store.workspaces_folder().join(SWEPT), "")),
        Ok(false) => {}
        Err(error) => tracing::warn!("can't remove unused content: {error}"),
    }
}

fn needed(store: &Store) -> io::Result<HashSet<Hash>> {
    let mut needed = HashSet::new();
    let is_short = is_short_of_space(store);
    for entry in fs::read_dir(store.workspaces_folder())? {
        let folder = entry?.path();
        let file = folder.join(SNAPSHOT);
        let is_fresh = !is_short && age_of(&file).is_some_and(|age| age < IDLE_TIME);
        let is_there = |it: &Snapshots| it.0.iter().all(|(folder, _)| Path::new(folder).is_dir());
        match is_fresh
            .then(|| Snapshots::load(&file).ok().filter(is_there))
            .flatten()
        {
            Some(snapshots) => needed.extend(snapshots.hashes()),
            None => remove_tree(&folder)?,
        }
    }
    for view in store.views() {
        let folder = store.view_folder(view);
        // Of a view that can't be read, anything may be needed.
        match unless_absent(load(&folder)) {
            Err(_) if store.discard_mark(view).exists() || migrate::is_due(&folder) => {}
            manifest => needed.extend(manifest?.iter().flat_map(|it| it.hashes())),
        }
        let base = unless_absent(Snapshots::load(&folder.join(BASE)))?;
        needed.extend(base.iter().flat_map(Snapshots::hashes));
    }
    Ok(needed)
}

fn is_short_of_space(store: &Store) -> bool {
    rustix::fs::statvfs(store.objects_folder()).is_ok_and(|disk| {
        let [free, all] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks * disk.f_frsize);
        free < (all / 10).min(2 << 30)
    })
}

/// A time in the future counts as now.
fn age_of(file: &Path) -> Option<Duration> {
    Some(
        file.metadata()
            .ok()?
            .modified()
            .ok()?
            .elapsed()
            .unwrap_or_default(),
    )
}
