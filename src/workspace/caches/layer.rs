//! One process's hold on the layer that a workspace's runs write.
//!
//! A cache that the host has too is an [overlay](super::overlays) of the two, of which each run gets
//! a copy. Any other cache is a plain folder.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use cordon_policy::planner::PlanContext;
use cordon_sandbox::open_no_follow;
use cordon_sandbox::plan::{Cache, CacheFolders, CacheWrites, MountKind, Plan, Source};
use rustix::fs::OFlags;
use walkdir::WalkDir;

use super::overlays::{Overlays, Stack, sweep};
use super::{
    Caches, INHERITED, UPPER, entries, is_opaque, made, make_folder, mark_as_used, random_name,
};
use crate::api::text::name_for;
use crate::api::{Context, Result};
use crate::sandbox::IdleKeeper;
use crate::store::{Lock, remove_tree};

/// Which layer a run gets, and which caches in it.
#[derive(Clone, PartialEq)]
pub struct LayerSpec {
    state_folder: PathBuf,
    workspace: PathBuf,
    /// What one run may read, it can copy into a cache. So profiles that hide different things get
    /// different layers.
    hidden: BTreeSet<String>,
    /// Whether it is the layer that no run writes.
    is_pristine: bool,
    /// Each with its place in the run.
    caches: Vec<(PathBuf, Cache)>,
}

/// Where one run's writes go.
#[derive(Clone, PartialEq)]
pub enum Destination {
    Layer,
    /// The folder of its view, and whether other runs can be on that.
    View {
        folder: PathBuf,
        is_shared: bool,
    },
    /// A run that can't write its workspace must not reach later runs through a cache either.
    Nowhere,
}

pub struct Layer {
    pub spec: LayerSpec,
    /// The workspace's.
    folder: PathBuf,
    /// For each cache: the folder that runs write, and those beneath it.
    stacks: Vec<(Source, Vec<Source>)>,
    overlays: Option<Overlays>,
    trouble: Option<String>,
    in_use: Lock,
}

/// What one sandbox is built with.
#[derive(Default)]
pub struct CacheMounts {
    pub folders: Vec<CacheFolders>,
    pub shared: Vec<(PathBuf, OwnedFd)>,
    /// Where the run's writes land on the disk.
    pub written: Vec<PathBuf>,
    /// The folders that are left out for being empty.
    pub left_out: Vec<PathBuf>,
    /// Why a cache lacks what is beneath the layer, if one does.
    pub trouble: Option<String>,
}

impl LayerSpec {
    /// `None` if `plan` has no caches.
    pub fn of(context: &PlanContext, plan: &Plan) -> Option<Self> {
        let caches = plan.mounts.iter().filter_map(|mount| match &mount.kind {
            MountKind::Cache(cache) => Some((mount.path.clone(), cache.clone())),
            _ => None,
        });
        let caches = Some(Vec::from_iter(caches)).filter(|caches| !caches.is_empty())?;
        Some(Self {
            state_folder: context.account().state_folder.clone(),
            workspace: context.workspace.path.clone(),
            hidden: context
                .profile
                .files
                .hide
                .iter()
                .map(ToString::to_string)
                .collect(),
            is_pristine: context.is_mcp_server,
            caches,
        })
    }
}

impl Layer {
    /// It blocks.
    pub fn open(spec: LayerSpec, keeper: impl FnOnce() -> Result<IdleKeeper>) -> Result<Self> {
        let step = format!("use {}", spec.state_folder.display());
        let caches = Caches::new(&spec.state_folder);
        let _turn = caches.take_turn().cannot(&step)?;
        let (mut this, layer) = Self::hold(spec, &caches).cannot(&step)?;
        let all = this.spec.caches.iter().zip(&this.stacks);
        let stacks = all.map(|((_, cache), (upper, lower))| Stack {
            cache,
            upper,
            lower,
        });
        let stacks = Vec::from_iter(stacks.filter(|stack| !stack.lower.is_empty()));
        if !stacks.is_empty() {
            // Without overlays, the run still has the layer.
            let overlays = keeper()
                .and_then(|keeper| Overlays::start(&layer.join("keepers"), &stacks, keeper));
            this.trouble = overlays
                .as_ref()
                .map_or_else(|error| Some(error.message.clone()), Overlays::failure);
            this.overlays = overlays.ok();
        }
        Ok(this)
    }

    /// Also returns the layer's folder.
    fn hold(spec: LayerSpec, caches: &Caches) -> io::Result<(Self, PathBuf)> {
        let folder = caches.of(&spec.workspace);
        if !folder.exists() {
            caches.add(&spec.workspace)?;
        }
        let rules = Vec::from_iter(spec.hidden.iter().map(String::as_str)).join("\0");
        let kind = if spec.is_pristine { "pristine\0" } else { "" };
        let layer = folder.join(name_for(Path::new(&format!("{kind}{rules}"))));
        let mut left = Vec::new();
        if Lock::try_take(&folder)?.is_some() {
            left.extend(entries(&layer.join("keepers")));
        }
        let in_use = Lock::share(&folder)?;
        mark_as_used(&folder);

        let marks = layer.join("overlaid");
        let overlaid = BTreeSet::from_iter(entries(&marks));
        let inherited = folder.join(INHERITED).join(UPPER);
        let has_inherited = !spec.is_pristine && inherited.exists();
        let mut stacks = Vec::new();
        for (_, cache) in &spec.caches {
            let name = folder_name(cache);
            let upper = made(&layer.join(UPPER).join(&name))?;
            let older = has_inherited.then(|| Source::at(inherited.join(&name)).ok());
            let lower = Vec::from_iter(older.flatten().into_iter().chain(cache.host_copy.clone()));
            let mark = marks.join(name);
            match (lower.is_empty(), overlaid.contains(&mark)) {
                (false, false) => make_folder(&marks).and_then(|()| fs::write(mark, ""))?,
                (true, true) => {
                    remove_whiteouts(&upper.path).and_then(|()| fs::remove_file(mark))?
                }
                _ => {}
            }
            stacks.push((upper, lower));
        }
        sweep(left)?;
        let this = Self {
            spec,
            folder,
            stacks,
            overlays: None,
            trouble: None,
            in_use,
        };
        Ok((this, layer))
    }

    /// Has it show what the host has now. If it can't, a new one must be opened. It blocks.
    pub fn refresh(&self) -> bool {
        // What kept its keeper from starting may be over.
        let is_ready = self
            .overlays
            .as_ref()
            .map_or(self.trouble.is_none(), Overlays::refresh);
        is_ready && self.in_use.is_at(&self.folder)
    }

    /// It must be new or refreshed since `plan` was made. It blocks.
    pub fn mounts_for(&self, plan: &Plan, destination: &Destination) -> Result<CacheMounts> {
        const STEP: &str = "prepare the view's caches";

        let copies = self.overlays.as_ref().map(Overlays::copies);
        let mut copies = copies.transpose()?.unwrap_or_default();
        if let Destination::View {
            folder,
            is_shared: false,
        } = destination
        {
            remove_tree(&folder.join("caches/work")).cannot(STEP)?;
        }
        let mut mounts = CacheMounts {
            trouble: self.trouble.clone(),
            ..CacheMounts::default()
        };
        for ((place, cache), (upper, lower)) in self.spec.caches.iter().zip(&self.stacks) {
            let mut copy = copies.remove(cache.name.as_str());
            let own = [upper].into_iter().chain(
                lower
                    .iter()
                    .filter(|it| Some(*it) != cache.host_copy.as_ref()),
            );
            if copy
                .take_if(|copy| lacks_a_secret(plan, place, copy, &Vec::from_iter(own)))
                .is_some()
            {
                mounts.trouble = Some(format!(
                    "the host has replaced a part of {} that another run is using",
                    cache.name
                ));
            }
            let is_left_out =
                copy.is_none() && *destination != Destination::Layer && is_empty(&upper.path);
            mounts
                .left_out
                .extend(is_left_out.then(|| upper.path.clone()));
            let writes = match destination {
                Destination::Layer => {
                    mounts.written.push(upper.path.clone());
                    CacheWrites::Kept
                }
                Destination::View { folder, .. } => {
                    let upper =
                        made(&folder.join("caches/upper").join(folder_name(cache))).cannot(STEP)?;
                    mounts.written.push(upper.path.clone());
                    let new_work = || made(&folder.join("caches/work").join(random_name()?));
                    // Without an overlay, it needs no work folder.
                    let work = if is_left_out {
                        upper.clone()
                    } else {
                        new_work().cannot(STEP)?
                    };
                    CacheWrites::Aside(upper, work)
                }
                Destination::Nowhere => CacheWrites::Nowhere,
            };
            let kept = (copy.is_none() && !is_left_out).then(|| upper.clone());
            mounts.folders.push(CacheFolders { kept, writes });
            mounts.shared.extend(copy.map(|copy| (place.clone(), copy)));
        }
        Ok(mounts)
    }
}

impl Drop for Layer {
    fn drop(&mut self) {
        mark_as_used(&self.folder);
    }
}

/// Whether `overlay`, which goes to `place`, lacks a file of the host's that `plan` covers, though
/// no run has removed that in `layers`. Init could not cover it, and a later remount would show it.
fn lacks_a_secret(plan: &Plan, place: &Path, overlay: &OwnedFd, layers: &[&Source]) -> bool {
    let inner = plan
        .mounts
        .iter()
        .filter_map(|mount| mount.path.strip_prefix(place).ok());
    inner
        .filter(|path| !path.as_os_str().is_empty())
        .any(|path| {
            let replaces = |entry: PathBuf| {
                entry
                    .symlink_metadata()
                    .is_ok_and(|found| !found.is_dir() || is_opaque(&entry))
            };
            let is_removed =
                |layer: &&Source| path.ancestors().any(|step| replaces(layer.path.join(step)));
            open_no_follow(overlay, path, OFlags::PATH | OFlags::NOFOLLOW).is_err()
                && !layers.iter().any(is_removed)
        })
}

fn folder_name(cache: &Cache) -> String {
    cache.name.replace('%', "%25").replace('/', "%2F")
}

pub fn is_empty(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none())
}

/// An overlay marks what a run has removed of the host's with a device. A plain folder would show
/// those.
fn remove_whiteouts(upper: &Path) -> io::Result<()> {
    let all = WalkDir::new(upper).into_iter().flatten();
    for mark in all.filter(|entry| {
        fs::symlink_metadata(entry.path()).is_ok_and(|it| it.file_type().is_char_device())
    }) {
        // A run may be at work there, and put a link in the place of a folder.
        let (folder, name) = cordon_policy::paths::open_parent(mark.path())?;
        // One in a read-only folder stays.
        let _ = rustix::fs::unlinkat(folder, name, rustix::fs::AtFlags::empty());
    }
    Ok(())
}
