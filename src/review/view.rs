//! One view: making it, taking turns with it, and putting a run on it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use serde::Serialize;

use super::baseline::Baseline;
use super::manifest::Manifest;
use super::tree::{Node, Tree, unless_absent};
use crate::config::Workspace;
use crate::git::Head;
use crate::plan::{Overlay, Source};
use crate::planner::ViewLayers;
use crate::sandbox::release_free_memory;
use crate::store::{Lock, Store, remove_tree, write_atomically};
use crate::wire::Name;
use crate::wire::{Changes, Code, Context, JobId, Result, Review};

const MANIFEST: &str = "manifest.json";
const BASELINE: &str = "baseline.json";
/// With more paths than this, a view has taken enough memory to be worth giving back.
const LARGE: usize = 2000;

/// Whoever holds one has the view to itself, unless it is only [peeked](Self::peek) at.
pub struct View {
    pub id: JobId,
    pub(super) store: Arc<Store>,
    pub(super) folder: PathBuf,
    pub(super) manifest: Manifest,
    /// How many paths the manifest had when it was read.
    paths_loaded: usize,
    pub(super) lock: Option<Lock>,
}

impl View {
    /// The view's id is that of the job that makes it.
    pub fn create(store: &Arc<Store>, id: JobId, workspace: &Workspace) -> Result<Self> {
        let manifest = Manifest {
            workspace: Name(workspace.path.clone()),
            git_folder: workspace.git_folder().map(|folder| Name(folder.to_owned())),
            start: Head::read(&workspace.path).unwrap_or_default(),
            ..Manifest::default()
        };
        let folder = store.view_folder(id);
        let lock = store.staging_dir()?.move_to(&folder)?;
        Ok(Self {
            id,
            store: Arc::clone(store),
            folder,
            manifest,
            paths_loaded: 0,
            lock: Some(lock),
        })
    }

    /// Its manifest is still to be read.
    pub(super) fn lock(store: &Arc<Store>, id: JobId) -> Result<Self> {
        let folder = store.view_folder(id);
        let step = format_args!("open the view of {id}");
        let lock = Lock::try_take(&folder).cannot(step)?.ok_or_else(|| {
            Code::Busy
                .because(format_args!("the view of {id} is in use"))
                .fix("wait for its run to end, or kill that; a service ends only when it is killed")
        })?;
        Ok(Self {
            id,
            store: Arc::clone(store),
            folder,
            manifest: Manifest::default(),
            paths_loaded: 0,
            lock: Some(lock),
        })
    }

    /// A view that another process has, as that last recorded it. Nothing may be written to it.
    pub(super) fn peek(store: &Arc<Store>, id: JobId) -> Result<Self> {
        let mut view = Self {
            id,
            store: Arc::clone(store),
            folder: store.view_folder(id),
            manifest: Manifest::default(),
            paths_loaded: 0,
            lock: None,
        };
        view.reload().map(|()| view)
    }

    pub fn workspace_of(store: &Store, id: JobId) -> Result<PathBuf> {
        Ok(load(&store.view_folder(id))?.workspace.0)
    }

    pub fn workspace(&self) -> &Path {
        &self.manifest.workspace.0
    }

    pub fn changes(&self, path: &Path, most: usize) -> Changes {
        self.manifest.changes(path, most)
    }

    /// Makes the view ready for its next run. Returns the overlays for that run's plan.
    pub fn begin_run(&mut self) -> Result<ViewLayers> {
        self.require_kept()?;
        remove_tree(&self.folder.join("work")).cannot("clear the overlay's work folder")?;
        self.keep_applied()
            .cannot("keep a copy of the applied files")?;
        let mut overlays = Vec::new();
        for (lower, name) in self.layers() {
            let upper = self.folder.join(name);
            let work = self.folder.join("work").join(name);
            let make = || {
                fs::create_dir_all(&upper)?;
                // The top of an overlay has the mode of its upper layer.
                fs::set_permissions(&upper, lower.metadata()?.permissions())?;
                fs::create_dir_all(&work)
            };
            make().cannot(format_args!("create {}", upper.display()))?;
            let upper = Some((Source::at(upper)?, Source::at(work)?));
            overlays.push((
                lower.to_owned(),
                Overlay {
                    lower: vec![Source::at(lower)?],
                    upper,
                },
            ));
        }
        let baseline = Baseline::note(self.workspace()).cannot("look at the workspace")?;
        self.write(BASELINE, &baseline)?;
        self.manifest.baseline = Some(baseline);
        match self.folder.join(MANIFEST).exists() {
            true => self.publish_state()?,
            false => self.save()?,
        }
        Ok(ViewLayers {
            folder: self.folder.clone(),
            overlays,
        })
    }

    /// A run may change them again. Its diff, and a merge, then start from what was applied.
    fn keep_applied(&self) -> io::Result<()> {
        let upper = self.tree("upper")?;
        for (Name(path), record) in &self.manifest.paths {
            let digest = record.host.as_ref().and_then(Node::digest);
            if record.is_applied()
                && !record.ignored
                && digest.is_some_and(|digest| !self.blob(digest).exists())
            {
                self.keep(&upper, path)?;
            }
        }
        Ok(())
    }

    /// The overlays that show the view read-only.
    pub fn read_only(&self) -> Result<ViewLayers> {
        let mut overlays = Vec::new();
        for (lower, name) in self
            .layers()
            .filter(|(_, name)| self.folder.join(name).exists())
        {
            let layers = vec![Source::at(self.folder.join(name))?, Source::at(lower)?];
            overlays.push((
                lower.to_owned(),
                Overlay {
                    lower: layers,
                    upper: None,
                },
            ));
        }
        Ok(ViewLayers {
            folder: self.folder.clone(),
            overlays,
        })
    }

    /// The folders that get an overlay, each with the name of its upper layer.
    fn layers(&self) -> impl Iterator<Item = (&Path, &'static str)> {
        let apart = self.git_folder_apart().filter(|folder| folder.is_dir());
        [(self.workspace(), "upper")]
            .into_iter()
            .chain(apart.map(|folder| (folder, "git")))
    }

    /// That of a linked worktree.
    pub(super) fn git_folder_apart(&self) -> Option<&Path> {
        let folder = self
            .manifest
            .git_folder
            .as_ref()
            .map(|folder| folder.0.as_path());
        folder.filter(|folder| !folder.starts_with(self.workspace()))
    }

    /// The changes at or beneath `path` that are not applied.
    pub fn pending<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        self.manifest
            .named(path)
            .filter(|(_, record)| record.is_pending())
            .map(|(path, _)| path)
    }

    /// The paths of which the diff of `path` shows what the host has or had.
    pub fn shown_of_host<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        self.manifest
            .differences(path)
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

    pub(super) fn reload(&mut self) -> Result<()> {
        let is_discarded = self.store.discard_mark(self.id).exists();
        self.manifest = match load(&self.folder) {
            Err(_) if is_discarded => Manifest::default(),
            other => other?,
        };
        self.paths_loaded = self.manifest.paths.len();
        if is_discarded {
            self.manifest.discard();
        }
        Ok(())
    }

    pub(super) fn save(&self) -> Result<()> {
        self.write(MANIFEST, &self.manifest)?;
        self.save_state()
    }

    /// Whether the stored manifest would be up to date if only the baseline were dropped.
    pub(super) fn has_baseline_apart(&self) -> bool {
        self.folder.join(BASELINE).exists()
    }

    /// Enough to save a view whose manifest has lost its baseline, and is otherwise the same.
    pub(super) fn save_state(&self) -> Result<()> {
        if self.is_finalized() && self.has_baseline_apart() {
            fs::remove_file(self.folder.join(BASELINE)).cannot("remove the view's baseline")?;
        }
        self.publish_state()
    }

    fn write(&self, name: &str, content: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(content).map_err(|error| Code::Internal.because(error))?;
        write_atomically(&self.folder.join(name), &text, 0o600)
    }

    /// Tells retention whether there is anything to keep.
    pub(super) fn publish_state(&self) -> Result<()> {
        self.store.set_review(self.id, self.manifest.state())
    }

    /// Applies and undos happen one at a time, since several views can have one workspace.
    pub(super) fn take_turn(&self) -> Result<Lock> {
        Lock::take(&self.store.views_folder()).cannot("lock the views")
    }

    pub(super) fn tree(&self, part: &str) -> io::Result<Tree> {
        fs::create_dir_all(self.folder.join(part))?;
        Tree::open(&self.folder.join(part))
    }

    /// Reads what the host has at `path`. If that is a file, a copy is kept among the blobs.
    pub(super) fn keep(&self, host: &Tree, path: &Path) -> io::Result<Option<Node>> {
        let node = host.stat_node(path)?;
        let Some(Node::File { .. }) = node else {
            return Ok(node);
        };
        let node = host.read(path, &mut self.draft()?)?;
        if let Some(digest) = node.as_ref().and_then(Node::digest) {
            self.keep_draft(digest)?;
        }
        Ok(node)
    }

    /// Takes the content of the next blob.
    pub(super) fn draft(&self) -> io::Result<fs::File> {
        fs::create_dir_all(self.blob(""))?;
        fs::File::create(self.blob("draft"))
    }

    pub(super) fn keep_draft(&self, digest: &str) -> io::Result<()> {
        fs::rename(self.blob("draft"), self.blob(digest))
    }

    pub(super) fn blob(&self, digest: &str) -> PathBuf {
        self.folder.join("blobs").join(digest)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        let paths = std::mem::take(&mut self.manifest.paths).len();
        if paths.max(self.paths_loaded) > LARGE {
            release_free_memory();
        }
    }
}

fn load(folder: &Path) -> Result<Manifest> {
    let read = || {
        // First, since it is removed only after the manifest has been saved.
        let baseline = unless_absent(fs::read(folder.join(BASELINE)))?;
        let mut manifest: Manifest =
            serde_json::from_str(&fs::read_to_string(folder.join(MANIFEST))?)?;
        if let Some(text) = baseline {
            manifest.baseline = serde_json::from_slice(&text)?;
        }
        io::Result::Ok(manifest)
    };
    read()
        .cannot(format_args!("read {}", folder.join(MANIFEST).display()))
        .map_err(|error| error.fix("discard the view"))
}
