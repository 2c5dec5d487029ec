//! Removes old checkpoints, the content that nothing needs, and what has been kept for workspaces that
//! are idle.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cordon_policy::config::file::Config;

use super::migrate;
use super::view::{BASE, load};
use crate::api::text::name_for;
use crate::api::{Result, Timestamp};
use crate::store::{Store, disk_usage, remove_tree};
use crate::workspace::snapshot::{Hash, Marks, Objects, Snapshots, unless_absent};

pub(super) const SNAPSHOT: &str = "snapshot";
pub(super) const SPARE: &str = "spare";
/// Its time says when the last sweep was.
const SWEPT: &str = "swept";
const INTERVAL: Duration = Duration::from_secs(3600);
const IDLE_TIME: Duration = Duration::from_secs(7 * 24 * 3600);
const STAMPS_TIME: Duration = Duration::from_secs(60 * 24 * 3600);

pub(in crate::review) fn workspace_folder(store: &Store, workspace: &Path) -> PathBuf {
    store.workspaces_folder().join(name_for(workspace))
}

/// It does nothing if it has been done lately, unless the disk is nearly full or a checkpoint has
/// expired. Without a `config`, every checkpoint stays. It can block.
pub fn sweep(store: &Store, config: Option<&Config>) {
    let age = age_of(&store.workspaces_folder().join(SWEPT));
    let has_expired = |config| {
        let (oldest_kept, _) = store.checkpoint_bounds(config);
        // With some slack, or a sweep would follow each one's end.
        let slack = (oldest_kept.elapsed_ms() / 16) as i64;
        let oldest = store.oldest_checkpoint().ok().flatten();
        oldest.is_some_and(|it| it.0.saturating_add(slack) < oldest_kept.0)
    };
    if age.is_none_or(|age| age > INTERVAL)
        || is_short_of_space(store)
        || config.is_some_and(has_expired)
    {
        sweep_now(store, config);
    }
}

/// Returns whether it has, which it can't while someone uses the objects.
pub fn sweep_now(store: &Store, config: Option<&Config>) -> bool {
    let all_needed = || {
        let mut needed = needed(store)?;
        needed.extend(prune_checkpoints(store, config).map_err(io::Error::other)?);
        Ok(needed)
    };
    let swept = Objects::sweep(&store.objects_folder(), all_needed);
    let swept = swept.inspect_err(|error| tracing::warn!("can't remove unused content: {error}"));
    swept.is_ok_and(|has_swept| has_swept)
        && fs::write(store.workspaces_folder().join(SWEPT), "").is_ok()
}

/// Removes the oldest until the rest are within their bounds. Returns the content of those.
fn prune_checkpoints(store: &Store, config: Option<&Config>) -> Result<impl Iterator<Item = Hash>> {
    let bounds = config.map(|config| store.checkpoint_bounds(config));
    let (oldest_kept, mut max_bytes) = bounds.unwrap_or((Timestamp(i64::MIN), u64::MAX));
    if config.is_some() && is_short_of_space(store) {
        max_bytes = max_bytes.min(disk_usage(&store.objects_folder()) / 2);
    }
    let (mut kept, mut bytes) = (Marks::default(), 0);
    let mut expired = Vec::new();
    let mut has_spared_latest = false;
    store.visit_checkpoints(|record| {
        let is_running = record.ended.is_none();
        if !is_running && (!expired.is_empty() || record.ended < Some(oldest_kept)) {
            return expired.push(record.id);
        }
        let mut new = Marks::default();
        for root in [Some(record.root), record.after].into_iter().flatten() {
            let root = Hash::parse(root);
            bytes += root.map_or(0, |it| new.add(&store.objects_folder(), it, &kept));
        }
        // Or a large change could not be undone for even a moment.
        let is_spared = is_running || !std::mem::replace(&mut has_spared_latest, true);
        match is_spared || bytes <= max_bytes {
            true => kept.absorb(new),
            false => expired.push(record.id),
        }
    })?;
    if !expired.is_empty() {
        store.remove_checkpoints(&expired)?;
    }
    for file in fs::read_dir(store.stamps_folder())
        .into_iter()
        .flatten()
        .flatten()
    {
        if age_of(&file.path()).is_some_and(|age| age > STAMPS_TIME) {
            let _ = fs::remove_file(file.path());
        }
    }
    Ok(kept.into_hashes())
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
    let parts = |view| store.part_folders(view).map(move |folder| (view, folder));
    for (view, folder) in store.views().flat_map(parts) {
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
    Objects::room(&store.objects_folder()) == 0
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
