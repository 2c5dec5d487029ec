//! One view: making it, taking turns with it, and putting a run on it.

use std::fs;
use std::io;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::manifest::Manifest;
use super::outset::Outset;
use super::tree::{Content, Node, Tree};
use super::{Name, journal};
use crate::plan::{Access, Overlay, Source};
use crate::policy::{Planned, Workspace};
use crate::store::{Lock, Store, remove_tree, write_atomically};
use crate::wire::{Changes, Code, Context, JobId, Result, Review};

const MANIFEST: &str = "manifest.json";

/// Whoever holds one has the view to itself.
pub struct View {
    pub id: JobId,
    pub(super) store: Arc<Store>,
    pub(super) folder: PathBuf,
    pub(super) manifest: Manifest,
    _lock: Lock,
}

impl View {
    /// The view's id is that of the job that makes it.
    pub fn create(store: &Arc<Store>, id: JobId, workspace: &Workspace) -> Result<Self> {
        let manifest = Manifest {
            workspace: Name(workspace.path.clone()),
            git_folder: workspace.git_folder().map(|folder| Name(folder.to_owned())),
            ..Manifest::default()
        };
        let folder = store.view_folder(id);
        let lock = store.draft()?.move_to(&folder)?;
        Ok(Self { id, store: Arc::clone(store), folder, manifest, _lock: lock })
    }

    /// Also finishes or rolls back an apply that a crash has cut short.
    pub fn open(store: &Arc<Store>, id: JobId) -> Result<Self> {
        let folder = store.view_folder(id);
        let step = format_args!("open the view of {id}");
        let lock = Lock::try_take(&folder).cannot(step)?.ok_or_else(|| {
            Code::Busy.because(format_args!("the view of {id} is in use")).fix("wait for its run to end, or kill that")
        })?;
        let mut view = Self { id, store: Arc::clone(store), folder, manifest: Manifest::default(), _lock: lock };
        view.reload()?;
        if journal::is_under_way(&view.folder) {
            let _turn = view.take_turn()?;
            journal::settle(&view)?;
        }
        Ok(view)
    }

    /// Deals with every apply that a crash has cut short.
    pub fn recover_all(store: &Arc<Store>) {
        for id in store.views().filter(|id| journal::is_under_way(&store.view_folder(*id))) {
            match View::open(store, id) {
                Err(error) if error.code != Code::Busy => tracing::error!("{error}"),
                _ => {}
            }
        }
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

    /// Makes `planned` the view's next run.
    pub fn begin_run(&mut self, planned: &mut Planned) -> Result<()> {
        self.require_kept()?;
        remove_tree(&self.folder.join("work")).cannot("clear the overlay's work folder")?;
        let mut overlays = Vec::new();
        for (lower, name) in self.layers(planned) {
            let (upper, work) = (self.folder.join(name), self.folder.join("work").join(name));
            let make = || {
                fs::create_dir_all(&upper)?;
                // The top of an overlay has the mode of its upper layer.
                fs::set_permissions(&upper, lower.metadata()?.permissions())?;
                fs::create_dir_all(&work)
            };
            make().cannot(format_args!("create {}", upper.display()))?;
            let upper = Some((Source::at(upper)?, Source::at(work)?));
            overlays.push((lower, Overlay { lower: vec![Source::at(lower)?], upper }));
        }
        planned.put_under_review(overlays);
        planned.view = Some(self.folder.clone());

        self.manifest.unsealed = Some(Outset::note(self.workspace()).cannot("look at the workspace")?);
        self.save()
    }

    /// Has `planned` show the view read-only.
    pub fn show(&self, planned: &mut Planned) -> Result<()> {
        let mut overlays = Vec::new();
        for (lower, name) in self.layers(planned).filter(|(_, name)| self.folder.join(name).exists()) {
            let layers = vec![Source::at(self.folder.join(name))?, Source::at(lower)?];
            overlays.push((lower, Overlay { lower: layers, upper: None }));
        }
        planned.put_under_review(overlays);
        Ok(())
    }

    /// The folders that get an overlay in `planned`, each with the name of its upper layer.
    fn layers<'b>(&'b self, planned: &Planned) -> impl Iterator<Item = (&'b Path, &'static str)> + use<'b> {
        let apart = self.git_folder_apart().filter(|folder| planned.plan.access(folder) == Some(Access::Write));
        [(self.workspace(), "upper")].into_iter().chain(apart.map(|folder| (folder, "git")))
    }

    /// That of a linked worktree.
    pub(super) fn git_folder_apart(&self) -> Option<&Path> {
        let folder = self.manifest.git_folder.as_ref().map(|folder| folder.0.as_path());
        folder.filter(|folder| !folder.starts_with(self.workspace()))
    }

    /// Drops the changes that are not applied. What is applied can still be undone.
    pub fn discard(&mut self, most: usize) -> Result<Changes> {
        let pending = self.manifest.named(Path::new("")).filter(|(_, record)| record.is_pending());
        let dropped = pending.map(|(path, record)| (path, record.host.as_ref(), record.view.as_ref()));
        let changes = Changes { review: Review::Discarded, ..self.manifest.list(dropped, most) };

        self.manifest.paths.retain(|_, record| record.is_applied());
        (self.manifest.review, self.manifest.unsealed, self.manifest.unfetched) = (Review::Discarded, None, false);
        // Room is made first, since the disk may be full.
        let blobs = self.manifest.paths.is_empty().then_some("blobs");
        for part in ["upper", "git", "work", "caches", "commits", "diffs"].into_iter().chain(blobs) {
            remove_tree(&self.folder.join(part)).cannot(format_args!("remove the view of {}", self.id))?;
        }
        self.save().map(|()| changes)
    }

    pub(super) fn require_kept(&self) -> Result<()> {
        if self.manifest.review == Review::Discarded {
            let error = Code::NotFound.because(format_args!("the view of {} has been discarded", self.id));
            return Err(error.fix("start a new review run"));
        }
        Ok(())
    }

    pub(super) fn reload(&mut self) -> Result<()> {
        self.manifest = load(&self.folder)?;
        Ok(())
    }

    pub(super) fn save(&self) -> Result<()> {
        let text = serde_json::to_string(&self.manifest).map_err(|error| Code::Internal.because(error))?;
        write_atomically(&self.folder.join(MANIFEST), &text, 0o600)?;
        self.publish_state()
    }

    /// Tells retention whether there is anything to keep.
    pub(super) fn publish_state(&self) -> Result<()> {
        let Manifest { review, unsealed, unfetched, paths, .. } = &self.manifest;
        let state = match review {
            _ if unsealed.is_some() => Some(Review::Pending),
            Review::Pending if !unfetched && !paths.values().any(|record| record.is_pending()) => None,
            _ => Some(*review),
        };
        self.store.set_review(self.id, state)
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
        let glanced = host.glance(path)?;
        let Some(Node::File { .. }) = glanced else { return Ok(glanced) };
        let draft = self.blob("draft");
        fs::create_dir_all(self.blob(""))?;
        let node = host.read(path, &mut fs::File::create(&draft)?)?;
        if let Some(Node::File { content: Content::Sha256(digest), .. }) = &node {
            fs::rename(draft, self.blob(digest))?;
        }
        Ok(node)
    }

    pub(super) fn blob(&self, digest: &str) -> PathBuf {
        self.folder.join("blobs").join(digest)
    }
}

fn load(folder: &Path) -> Result<Manifest> {
    let path = folder.join(MANIFEST);
    fs::read(&path).and_then(|text| Ok(serde_json::from_slice(&text)?)).cannot(format_args!("read {}", path.display()))
}
