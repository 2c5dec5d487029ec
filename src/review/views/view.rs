//! The view of one project: its files in cordon's state, and taking turns with it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_policy::config::Profile;
use cordon_policy::planner::ViewLayers;
use cordon_sandbox::plan::{Overlay, Source};
use cordon_sandbox::release_free_memory;

use super::super::manifest::Manifest;
use crate::api::{Changes, Code, Context, JobId, Name, Prefix, Result, Review};
use crate::store::{Lock, Store, write_atomically};
use crate::workspace::snapshot::{Node, Objects, Role, Snapshots, Tree, unless_absent};

pub(super) const MANIFEST: &str = "manifest.json";
pub(super) const BASE: &str = "base";
pub(super) const TREE: &str = "tree";
/// With more paths than this, a view has taken enough memory to be worth giving back.
const LARGE: usize = 2000;

/// Whoever holds one has the view to itself, unless it is only [peeked](Self::peek) at.
pub struct View {
    pub id: JobId,
    pub(in crate::review) prefix: Prefix,
    pub(in crate::review) store: Arc<Store>,
    pub(in crate::review) folder: PathBuf,
    pub(in crate::review) manifest: Manifest,
    /// Without a tree, this is the view's own folder.
    pub(super) layers_folder: PathBuf,
    /// The most paths that it has had in memory.
    pub(super) paths_loaded: std::sync::atomic::AtomicUsize,
    /// On the view, or for a peek a shared one on its tree, which keeps that from being given up.
    pub(super) _lock: Option<Lock>,
}

/// One of the host's folders that a view takes the place of.
pub struct Layer {
    pub host: PathBuf,
    /// The names of the overlay's two folders.
    pub upper: &'static str,
    pub lower: &'static str,
}

impl View {
    /// The view's id is that of the job that makes it.
    pub fn create(store: &Arc<Store>, id: JobId, workspace: &Path) -> Result<Self> {
        let lock = store.staging_dir()?.move_to(&store.view_folder(id))?;
        let mut view = Self::unread(store, id, Some(lock));
        view.manifest.workspace = Name(workspace.to_owned());
        Ok(view)
    }

    /// Changes that are in the workspace already, and whose content is among the objects. It serves
    /// only to show them.
    pub(in crate::review) fn of_changes(
        store: &Arc<Store>,
        job: JobId,
        manifest: Manifest,
    ) -> Self {
        let mut view = Self::unread(store, job, None);
        view.folder = store.job_folder(job);
        view.layers_folder = view.folder.clone();
        view.manifest = manifest;
        view
    }

    /// Its manifest is still to be read.
    pub(super) fn lock(store: &Arc<Store>, id: JobId) -> Result<Self> {
        let step = format_args!("open the view of {id}");
        let lock = Lock::try_take(&store.view_folder(id))
            .cannot(step)?
            .ok_or_else(|| {
                Code::Busy
                .because(format_args!("the view of {id} is in use"))
                .fix("wait for its run to end, or kill that; a service ends only when it is killed")
            })?;
        Ok(Self::unread(store, id, Some(lock)))
    }

    pub(super) fn unread(store: &Arc<Store>, id: JobId, lock: Option<Lock>) -> Self {
        Self::in_folder(store, id, store.view_folder(id), lock)
    }

    pub(super) fn in_folder(
        store: &Arc<Store>,
        id: JobId,
        folder: PathBuf,
        lock: Option<Lock>,
    ) -> Self {
        let tree = folder.join(TREE);
        Self {
            id,
            prefix: Prefix::default(),
            store: Arc::clone(store),
            layers_folder: if tree.exists() { tree } else { folder.clone() },
            folder,
            manifest: Manifest::default(),
            paths_loaded: 0.into(),
            _lock: lock,
        }
    }

    pub fn workspace(&self) -> &Path {
        &self.manifest.workspace.0
    }

    pub fn changes(&self, path: &Path, most: usize) -> Changes {
        self.manifest.changes(path, most)
    }

    pub fn has_tree(&self) -> bool {
        self.layers_folder != self.folder
    }

    /// The workspace's comes first.
    pub(in crate::review) fn layers(&self) -> Vec<Layer> {
        let layer = |host, upper, lower| Layer { host, upper, lower };
        let git_folder = self.manifest.repository().map(|it| it.common);
        let apart = git_folder.filter(|folder| !folder.starts_with(self.workspace()));
        [layer(self.workspace().to_owned(), "upper", "lower")]
            .into_iter()
            .chain(apart.map(|folder| layer(folder, "git", "git-lower")))
            .collect()
    }

    /// A layer's upper folder, and what lies beneath it: without a tree, the host's own folder.
    pub(in crate::review) fn folders_of(&self, layer: &Layer) -> [PathBuf; 2] {
        let lower = match self.has_tree() {
            true => self.layers_folder.join(layer.lower),
            false => layer.host.clone(),
        };
        [self.layers_folder.join(layer.upper), lower]
    }

    /// Where the view's runs have written what they see at the absolute `path`.
    pub(in crate::review) fn upper_path(&self, path: &Path) -> Option<PathBuf> {
        let place = |layer: &Layer| {
            Some(
                self.layers_folder
                    .join(layer.upper)
                    .join(path.strip_prefix(&layer.host).ok()?),
            )
        };
        self.layers().iter().find_map(place)
    }

    /// The overlays that show the view read-only, without its guards.
    pub(in crate::review) fn bare_layers(&self) -> Result<ViewLayers> {
        let mut overlays = Vec::new();
        for layer in self.layers() {
            let folders = self.folders_of(&layer);
            if folders[0].exists() {
                let lower = folders
                    .into_iter()
                    .map(Source::at)
                    .collect::<Result<_, _>>()?;
                overlays.push((layer.host, Overlay { lower, upper: None }));
            }
        }
        Ok(ViewLayers {
            folder: self.folder.clone(),
            overlays,
            hidden: Vec::new(),
            paths: Arc::default(),
        })
    }

    /// The same, for the eyes of a caller who has `profile`. It must have a tree.
    pub fn read_only_layers(&self, profile: &Profile) -> Result<ViewLayers> {
        let mut layers = self.bare_layers()?;
        layers
            .hidden
            .extend(self.manifest.hidden.iter().map(|Name(path)| path.clone()));
        if !(profile.files.hide.is_empty() && profile.files.protect.is_empty()) {
            let base = self.base().cannot("read the view's snapshot")?;
            let entries = base
                .of(self.workspace())
                .into_iter()
                .flat_map(|it| it.iter());
            let paths = entries
                .filter(|(_, entry)| entry.role != Role::Git)
                .map(|(path, _)| path);
            let changed = self
                .manifest
                .records
                .keys()
                .map(|Name(path)| path.as_path());
            let start = if self.prefix.is_empty() {
                Path::new("")
            } else {
                self.workspace()
            };
            layers.paths = paths.chain(changed).map(|path| start.join(path)).collect();
        }
        Ok(layers)
    }

    /// Empty if it is no longer needed.
    pub(in crate::review) fn base(&self) -> io::Result<Snapshots> {
        let base = match Snapshots::load(&self.folder.join(BASE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !self.has_tree() => {
                Snapshots::default()
            }
            other => other?,
        };
        let paths = base
            .0
            .iter()
            .map(|(_, snapshot)| snapshot.entries.len())
            .sum();
        self.paths_loaded
            .fetch_max(paths, std::sync::atomic::Ordering::Relaxed);
        Ok(base)
    }

    pub(in crate::review) fn objects(&self) -> io::Result<Objects> {
        Objects::open(self.store.objects_folder())
    }

    /// The content of `node`, which is one of the versions of `path`. It is not checked. `None` if
    /// cordon does not have it.
    pub(in crate::review) fn content(
        &self,
        objects: &Objects,
        path: &Path,
        node: &Node,
    ) -> io::Result<Option<File>> {
        if let Some(file) = node.hash().and_then(|hash| objects.file(hash).ok()) {
            return Ok(Some(file));
        }
        let is_current = self
            .manifest
            .records
            .get(path)
            .is_some_and(|it| it.view.as_ref() == Some(node));
        let [upper, lower] = self.folders_of(&self.layers()[0]);
        let Some(tree) = unless_absent(Tree::open(if is_current { &upper } else { &lower }))?
        else {
            return Ok(None);
        };
        match is_current || (node.hash().is_none() && tree.holds(path, Some(node))?) {
            true => unless_absent(tree.file(path)),
            false => Ok(None),
        }
    }

    /// The changes at or beneath `path` that are not applied.
    pub fn pending<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        let named = self.manifest.named(path);
        named
            .filter(|(_, record)| record.is_pending())
            .map(|(path, _)| path)
    }

    /// The paths of which the diff of `path` shows what the host has or had.
    pub fn shown_of_host<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        let differences = self.manifest.differences(path);
        differences
            .filter(|(_, from, _)| from.is_some())
            .map(|(path, ..)| path)
    }

    pub fn require_kept(&self) -> Result<()> {
        if self.manifest.review == Review::Discarded {
            let error =
                Code::NotFound.because(format_args!("the view of {} has been discarded", self.id));
            return Err(error.fix("start a new review run"));
        }
        Ok(())
    }

    pub(in crate::review) fn reload(&mut self) -> Result<()> {
        let is_discarded = self.store.discard_mark(self.id).exists();
        self.manifest = match load(&self.folder) {
            Err(_) if is_discarded => Manifest::default(),
            other => other
                .cannot(format_args!(
                    "read {}",
                    self.folder.join(MANIFEST).display()
                ))
                .map_err(|error| error.fix("discard the view"))?,
        };
        *self.paths_loaded.get_mut() += self.manifest.records.len();
        if is_discarded {
            self.manifest.discard();
        }
        Ok(())
    }

    pub(in crate::review) fn save(&self) -> Result<()> {
        let text =
            serde_json::to_string(&self.manifest).map_err(|error| Code::Internal.because(error))?;
        write_atomically(&self.folder.join(MANIFEST), &text, 0o600)?;
        self.publish_state()
    }

    /// Tells retention whether there is anything to keep.
    pub(in crate::review) fn publish_state(&self) -> Result<()> {
        self.store
            .set_review(self.id, &self.folder, self.manifest.state())
    }

    pub(in crate::review) fn take_turn(&self) -> Result<Lock> {
        take_turn(&self.store)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        let paths = std::mem::take(&mut self.manifest.records).len();
        if paths.max(*self.paths_loaded.get_mut()) > LARGE {
            release_free_memory();
        }
    }
}

/// Applies and undos happen one at a time, since several can be meant for one workspace.
pub fn take_turn(store: &Store) -> Result<Lock> {
    Lock::take(&store.views_folder()).cannot("lock the views")
}

pub(super) fn load(folder: &Path) -> io::Result<Manifest> {
    Ok(serde_json::from_str(&fs::read_to_string(
        folder.join(MANIFEST),
    )?)?)
}
