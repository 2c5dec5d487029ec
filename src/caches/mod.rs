//! What runs have downloaded, kept for each workspace.
//!
//! Two overlays can't share an upper folder, and a lower one must not change while it is mounted.
//! So each run writes a folder of its own, which becomes a layer when the run has ended. A run pins
//! the layers that it uses with a shared lock, and layers that nobody has pinned are merged. Where
//! runs overlap without a pause, every layer is always pinned. Then the stack is kept low by one
//! new layer of hard links that stands in for many.
//!
//! ```text
//! caches/runs/N/upper/CACHE/        where one run writes
//! caches/kept/HASH/about.json       the workspace and the size
//! caches/kept/HASH/LAYER/CACHE/     numbered from the oldest
//! ```

mod layers;
mod lease;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub use lease::CacheLease;
use serde::{Deserialize, Serialize};

use crate::api::text::name_for;
use crate::api::{Context, Result, Timestamp};
use crate::paths::Resolved;
use crate::store::{Claim, Lock, disk_usage, remove_tree};

const ABOUT: &str = "about.json";

/// Needs no database, so that `cordon run` opens none.
#[derive(Clone)]
pub struct Caches(PathBuf);

#[derive(Default, Serialize, Deserialize)]
struct About {
    workspace: String,
    /// An upper bound, since a newer layer can replace files of an older one.
    bytes: u64,
}

#[derive(Serialize)]
pub struct CacheSummary {
    pub workspace: String,
    pub bytes: u64,
    pub used: Timestamp,
    #[serde(skip)]
    folder: PathBuf,
}

impl Caches {
    pub fn new(state_folder: &Path) -> Self {
        Self(Resolved::new(state_folder).path.join("caches"))
    }

    /// The least recently used first.
    pub fn list(&self) -> Vec<CacheSummary> {
        let mut all = self.estimates();
        all.iter_mut()
            .for_each(|cache| cache.bytes = measure(&cache.folder));
        all
    }

    /// Clears the cache of `workspace`, or all. Returns those that a run is still using.
    pub fn clear(&self, workspace: Option<&Path>) -> Result<Vec<CacheSummary>> {
        let is_meant = |cache: &CacheSummary| {
            workspace.is_none_or(|workspace| cache.folder == self.kept(workspace))
        };
        let clear = || {
            let turn = self.take_turn()?;
            self.estimates()
                .iter()
                .filter(|cache| is_meant(cache))
                .try_for_each(|cache| self.evict(cache).map(drop))?;
            self.end_turn(turn)
        };
        clear().cannot("clear the caches")?;
        Ok(self.list().into_iter().filter(is_meant).collect())
    }

    fn kept(&self, workspace: &Path) -> PathBuf {
        self.0.join("kept").join(name_for(workspace))
    }

    fn estimates(&self) -> Vec<CacheSummary> {
        let summary = |entry: fs::DirEntry| {
            let About { workspace, bytes } = About::read(&entry.path());
            let folder = entry.path();
            let used = entry
                .metadata()
                .and_then(|it| it.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            CacheSummary {
                workspace,
                bytes,
                used: Timestamp::ago(used.unwrap_or_default()),
                folder,
            }
        };
        let mut all: Vec<_> = fs::read_dir(self.0.join("kept"))
            .into_iter()
            .flatten()
            .flatten()
            .map(summary)
            .collect();
        all.sort_by_key(|cache| cache.used);
        all
    }

    /// Makes `upper` the newest layer of `workspace`, and then keeps to the widest limit of any
    /// config.
    fn add(&self, workspace: &Path, upper: &Path, limit: &Claim) -> io::Result<()> {
        let state_folder = self.0.parent().unwrap_or(&self.0);
        if let Err(error) = limit.register(state_folder) {
            tracing::warn!("{error}");
        }
        let max_bytes = limit.widest(state_folder);
        let folder = self.kept(workspace);
        let bytes = disk_usage(upper);
        let turn = self.take_turn()?;
        fs::create_dir_all(&folder)?;
        let bytes = About::read(&folder).bytes.saturating_add(bytes);
        About {
            workspace: workspace.to_string_lossy().into_owned(),
            bytes,
        }
        .write(&folder)?;
        layers::push(&folder, upper)?;

        let total = |all: &[CacheSummary]| {
            all.iter()
                .fold(0, |sum: u64, cache| sum.saturating_add(cache.bytes))
        };
        if total(&self.estimates()) > max_bytes {
            let all = self.list();
            let mut total = total(&all);
            for cache in &all {
                About {
                    workspace: cache.workspace.clone(),
                    bytes: cache.bytes,
                }
                .write(&cache.folder)?;
                if total > max_bytes {
                    total = total.saturating_sub(cache.bytes - self.evict(cache)?.min(cache.bytes));
                }
            }
        }
        self.end_turn(turn)
    }

    /// Moves the layers that are not in use to the trash. Returns the size of the rest.
    fn evict(
        &self,
        CacheSummary {
            workspace, folder, ..
        }: &CacheSummary,
    ) -> io::Result<u64> {
        let trash = self.0.join(format!("trash/{:016x}", getrandom::u64()?));
        fs::create_dir_all(&trash)?;
        for (number, layer) in layers::unpinned(folder)?.iter().enumerate() {
            fs::rename(layer, trash.join(number.to_string()))?;
        }
        if layers::all(folder)?.is_empty() {
            return remove_tree(folder).map(|()| 0);
        }
        let bytes = measure(folder);
        About {
            workspace: workspace.clone(),
            bytes,
        }
        .write(folder)
        .map(|()| bytes)
    }

    fn take_turn(&self) -> io::Result<Lock> {
        make_folder(&self.0).and_then(|()| Lock::take(&self.0))
    }

    /// Removing a large tree takes long, and no run has to wait for that.
    fn end_turn(&self, turn: Lock) -> io::Result<()> {
        let trash: Vec<_> = fs::read_dir(self.0.join("trash"))
            .into_iter()
            .flatten()
            .flatten()
            .collect();
        drop(turn);
        trash
            .iter()
            .try_for_each(|entry| remove_tree(&entry.path()))
    }
}

impl About {
    fn read(folder: &Path) -> Self {
        fs::read(folder.join(ABOUT))
            .ok()
            .and_then(|text| serde_json::from_slice(&text).ok())
            .unwrap_or_default()
    }

    fn write(&self, folder: &Path) -> io::Result<()> {
        Ok(serde_json::to_writer(
            File::create(folder.join(ABOUT))?,
            self,
        )?)
    }
}

fn measure(folder: &Path) -> u64 {
    layers::live(folder)
        .into_iter()
        .flatten()
        .map(|layer| disk_usage(&layer))
        .sum()
}

/// The state folder may not exist yet, and must be private.
fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}
