//! What runs have downloaded and installed, kept for each workspace, and held to the operator's bound.
//!
//! ```text
//! caches/workspaces/HASH/about.json         the workspace and the size
//! caches/workspaces/HASH/LAYER/upper/CACHE/ what runs have written
//! caches/workspaces/HASH/LAYER/overlaid/    a file for each cache that has been an overlay
//! caches/workspaces/HASH/LAYER/keepers/     the keepers' sockets, and the kernel's folders
//! caches/workspaces/HASH/inherited/upper/   read-only, beneath every layer
//! ```
//!
//! A process that uses a workspace's caches has a shared lock on that folder. Whoever adds or
//! removes anything first takes the lock on `caches/`.

mod layer;
mod migrate;
mod overlays;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use cordon_policy::paths::Resolved;
use cordon_sandbox::plan::Source;
pub use layer::{CacheMounts, Destination, Layer, LayerSpec, is_empty};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::api::text::name_for;
use crate::api::{Context, Result, Timestamp};
use crate::store::{Claim, Lock, remove_tree};

const ABOUT: &str = "about.json";
const UPPER: &str = "upper";
const INHERITED: &str = "inherited";
/// So few entries are measured after every run.
const FEW_ENTRIES: u32 = 1000;
/// More are measured after a run that has taken this long for each, which is some fifty times what
/// measuring takes.
const RUN_TIME_AN_ENTRY: Duration = Duration::from_micros(100);
/// After any run, if the last measurement is this old.
const MEASUREMENT_LIFETIME: Duration = Duration::from_secs(3600);
/// How long the folders of a workspace that has no downloads are kept.
const EMPTY_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// Needs no database, so that `cordon run` opens none.
#[derive(Clone)]
pub struct Caches(PathBuf);

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct About {
    workspace: String,
    bytes: u64,
    /// The files and folders in all its caches.
    #[serde(default)]
    entries: u32,
}

#[derive(Serialize)]
pub struct CacheSummary {
    pub workspace: String,
    pub bytes: u64,
    pub used: Timestamp,
    #[serde(skip)]
    entries: u32,
    #[serde(skip)]
    folder: PathBuf,
}

impl Caches {
    pub fn new(state_folder: &Path) -> Self {
        Self(Resolved::new(state_folder).path.join("caches"))
    }

    /// Those that hold anything, the least recently used first.
    pub fn list(&self) -> Vec<CacheSummary> {
        // What can't be migrated now is tried again, and the rest can still be listed.
        drop(self.0.exists().then(|| self.take_turn()));
        let mut all = self.last_measured();
        for cache in &mut all {
            (cache.bytes, cache.entries) = measure(&cache.folder);
        }
        all.retain(|cache| cache.entries > 0);
        all
    }

    /// Clears the cache of `workspace`, or all. Returns those that a run is still using.
    pub fn clear(&self, workspace: Option<&Path>) -> Result<Vec<CacheSummary>> {
        let is_meant = |cache: &CacheSummary| {
            workspace.is_none_or(|workspace| cache.folder == self.of(workspace))
        };
        let clear = || {
            let turn = self.take_turn()?;
            for cache in self.last_measured().iter().filter(|cache| is_meant(cache)) {
                self.evict(&cache.folder)?;
            }
            self.end_turn(turn)
        };
        clear().cannot("clear the caches")?;
        Ok(self.list().into_iter().filter(is_meant).collect())
    }

    /// Call it when a run that `took` so long could write the caches of `workspace`. Returns the
    /// widest bound of any config, if all caches together have passed that.
    pub fn account(
        &self,
        workspace: &Path,
        took: Duration,
        limit: &Claim,
    ) -> io::Result<Option<u64>> {
        let folder = self.of(workspace);
        let before = About::read(&folder);
        let is_old = || age(&folder.join(ABOUT)) > MEASUREMENT_LIFETIME;
        if before.entries > FEW_ENTRIES && took < RUN_TIME_AN_ENTRY * before.entries && !is_old() {
            return Ok(None);
        }
        let (bytes, entries) = measure(&folder);
        let now = About {
            workspace: workspace.to_string_lossy().into_owned(),
            bytes,
            entries,
        };
        if now == before && entries <= FEW_ENTRIES {
            return Ok(None);
        }
        let _turn = self.take_turn()?;
        // It may have been cleared meanwhile.
        if folder.exists() {
            now.write(&folder)?;
        }
        let state_folder = self.0.parent().unwrap_or(&self.0);
        limit.register(state_folder).map_err(io::Error::other)?;
        Ok(Some(limit.widest(state_folder)).filter(|most| total(&self.last_measured()) > *most))
    }

    /// Removes the least recently used that are not in use, until the rest fit.
    pub fn shrink_to(&self, max_bytes: u64) -> io::Result<()> {
        let turn = self.take_turn()?;
        let all = self.last_measured();
        let mut total = total(&all);
        for cache in &all {
            if total > max_bytes && self.evict(&cache.folder)? {
                total -= cache.bytes;
            }
        }
        self.end_turn(turn)
    }

    fn of(&self, workspace: &Path) -> PathBuf {
        self.0.join("workspaces").join(name_for(workspace))
    }

    /// Makes the folder for `workspace`. That is rare enough to remove others' empty ones too.
    fn add(&self, workspace: &Path) -> io::Result<()> {
        for cache in self.last_measured() {
            if cache.entries == 0
                && age(&cache.folder) > EMPTY_LIFETIME
                && measure(&cache.folder).1 == 0
                && Lock::try_take(&cache.folder)?.is_some()
            {
                remove_tree(&cache.folder)?;
            }
        }
        let folder = self.of(workspace);
        make_folder(&folder)?;
        About {
            workspace: workspace.to_string_lossy().into_owned(),
            ..About::default()
        }
        .write(&folder)
    }

    /// The least recently used first.
    fn last_measured(&self) -> Vec<CacheSummary> {
        let summary = |folder: PathBuf| {
            let About {
                workspace,
                bytes,
                entries,
            } = About::read(&folder);
            CacheSummary {
                workspace,
                bytes,
                entries,
                used: Timestamp::ago(age(&folder)),
                folder,
            }
        };
        let mut all: Vec<_> = entries(&self.0.join("workspaces")).map(summary).collect();
        all.sort_by_key(|cache| cache.used);
        all
    }

    /// Moves a workspace's `folder` to the trash, unless it is in use.
    fn evict(&self, folder: &Path) -> io::Result<bool> {
        let Some(_unused) = Lock::try_take(folder)? else {
            return Ok(false);
        };
        let trash = self.0.join("trash");
        make_folder(&trash)?;
        fs::rename(folder, trash.join(random_name()?)).map(|()| true)
    }

    fn take_turn(&self) -> io::Result<Lock> {
        make_folder(&self.0)?;
        let turn = Lock::take(&self.0)?;
        migrate::from_stacks(&self.0).map(|()| turn)
    }

    /// Removing a large tree takes long, and no run has to wait for that.
    fn end_turn(&self, turn: Lock) -> io::Result<()> {
        let trash: Vec<_> = entries(&self.0.join("trash")).collect();
        drop(turn);
        trash.iter().try_for_each(|entry| remove_tree(entry))
    }
}

impl About {
    fn read(folder: &Path) -> Self {
        let text = fs::read(folder.join(ABOUT)).unwrap_or_default();
        serde_json::from_slice(&text).unwrap_or_default()
    }

    fn write(&self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join(ABOUT), serde_json::to_vec(self)?)
    }
}

/// The bytes and the entries in all the caches in a workspace's `folder`.
fn measure(folder: &Path) -> (u64, u32) {
    let walks = entries(folder).flat_map(|layer| WalkDir::new(layer.join(UPPER)).min_depth(2));
    walks.flatten().fold((0, 0), |(bytes, entries), entry| {
        let file = entry
            .file_type()
            .is_file()
            .then(|| entry.metadata().ok())
            .flatten();
        (
            bytes.saturating_add(file.map_or(0, |file| file.len())),
            entries.saturating_add(1),
        )
    })
}

fn total(all: &[CacheSummary]) -> u64 {
    all.iter()
        .fold(0, |sum, cache| sum.saturating_add(cache.bytes))
}

fn age(path: &Path) -> Duration {
    let modified = path.metadata().and_then(|found| found.modified());
    modified
        .ok()
        .and_then(|time| time.elapsed().ok())
        .unwrap_or_default()
}

/// A workspace's folder has the time of its last use.
fn mark_as_used(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.set_modified(SystemTime::now()));
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

fn random_name() -> io::Result<String> {
    Ok(format!("{:016x}", getrandom::u64()?))
}

/// The state folder may not exist yet, and must be private.
fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn made(folder: &Path) -> io::Result<Source> {
    let found = folder
        .symlink_metadata()
        .or_else(|_| make_folder(folder).and_then(|()| folder.symlink_metadata()))?;
    Ok(Source {
        path: folder.to_owned(),
        inode: (&found).into(),
    })
}

/// Whether the folder replaces those beneath it, instead of being merged with them.
fn is_opaque(folder: &Path) -> bool {
    let mut value = [0];
    rustix::fs::lgetxattr(folder, "user.overlay.opaque", &mut value).is_ok() && value == *b"y"
}
