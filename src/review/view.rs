//! One view: making it, taking turns with it, and putting a run on it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use rustix::fs::{AtFlags, Mode};

use super::manifest::Manifest;
use super::outset::Outset;
use super::tree::{Content, Node, Tree};
use super::{Name, journal};
use crate::plan::{Access, Overlay, Source};
use crate::policy::{Index, Planned, TrackedHidden, Workspace};
use crate::sandbox::release_free_memory;
use crate::store::{Lock, Store, remove_tree, write_atomically};
use crate::wire::{Changes, Code, Context, JobId, Result, Review};

const MANIFEST: &str = "manifest.json";
/// With more paths than this, a view has taken enough memory to be worth giving back.
const LARGE: usize = 2000;

/// Whoever holds one has the view to itself.
pub struct View {
    pub id: JobId,
    pub(super) store: Arc<Store>,
    pub(super) folder: PathBuf,
    pub(super) manifest: Manifest,
    /// How many paths the manifest had when it was read.
    paths_loaded: usize,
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
        Ok(Self { id, store: Arc::clone(store), folder, manifest, paths_loaded: 0, _lock: lock })
    }

    /// Also finishes or rolls back an apply that a crash has cut short.
    pub fn open(store: &Arc<Store>, id: JobId) -> Result<Self> {
        let mut view = Self::lock(store, id)?;
        view.reload()?;
        view.finish_transaction()?;
        // Format 1 calls some clean views pending.
        if let Err(error) = view.publish_state() {
            tracing::warn!("{error}");
        }
        Ok(view)
    }

    fn finish_transaction(&self) -> Result<()> {
        if journal::is_under_way(&self.folder) {
            let _turn = self.take_turn()?;
            for leftover in journal::settle(self)? {
                tracing::warn!("an apply of {} has been taken back, but {leftover}", self.id);
            }
        }
        Ok(())
    }

    fn lock(store: &Arc<Store>, id: JobId) -> Result<Self> {
        let folder = store.view_folder(id);
        let step = format_args!("open the view of {id}");
        let lock = Lock::try_take(&folder).cannot(step)?.ok_or_else(|| {
            Code::Busy.because(format_args!("the view of {id} is in use")).fix("wait for its run to end, or kill that")
        })?;
        Ok(Self { id, store: Arc::clone(store), folder, manifest: Manifest::default(), paths_loaded: 0, _lock: lock })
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
        for hidden in &planned.tracked_hidden {
            if let Err(error) = self.mark_hidden(hidden) {
                planned
                    .notes
                    .push(format!("git may fail on hidden files, since the view's index can't be changed: {error}"));
            }
        }
        planned.view = Some(self.folder.clone());

        self.manifest.unsealed = Some(Outset::note(self.workspace()).cannot("look at the workspace")?);
        self.save()
    }

    /// Gives the view an index in which git passes over the hidden files. The host's stays as it is.
    fn mark_hidden(&self, hidden: &TrackedHidden) -> io::Result<()> {
        let mut layers = [(Some(self.workspace()), "upper"), (self.git_folder_apart(), "git")].into_iter();
        let holding =
            layers.find_map(|(lower, name)| Some((lower?, name, hidden.git_folder.strip_prefix(lower?).ok()?)));
        let Some((lower, name, inner)) = holding else { return Ok(()) };
        let upper = self.tree(name)?;
        let path = inner.join("index");
        let is_views_own = upper.metadata(&path)?.is_some();
        let mut index = Index::read(&if is_views_own { self.folder.join(name) } else { lower.to_owned() }.join(&path))?;
        if index.set_skipped(&hidden.files, true).is_empty() {
            return Ok(());
        }
        let mut folder = PathBuf::new();
        for part in inner {
            let parent = upper.folder(&folder)?;
            folder.push(part);
            if upper.metadata(&folder)?.is_none() {
                rustix::fs::mkdirat(&parent.0, part, Mode::RWXU)?;
                upper.folder(&folder)?.0.set_permissions(lower.join(&folder).metadata()?.permissions())?;
            }
        }
        if is_views_own {
            rustix::fs::unlinkat(upper.folder(inner)?.0, "index", AtFlags::empty())?;
        }
        index.write_to(&upper.create(&path)?)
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
    ///
    /// This is the way out of every trouble with a view, so it needs neither a sound manifest nor free space.
    pub fn discard(store: &Arc<Store>, id: JobId, most: usize) -> Result<Changes> {
        let mut view = Self::lock(store, id)?;
        let loaded = view.reload();
        let mut notes = Vec::new();
        if let Err(error) = loaded.clone().and_then(|()| view.finish_transaction()) {
            notes.push(format!("the view is damaged, so what was applied of it may not be undone: {error}"));
        }
        let pending = view.manifest.named(Path::new("")).filter(|(_, record)| record.is_pending());
        let dropped = pending.map(|(path, record)| (path, record.host.as_ref(), record.view.as_ref()));
        let changes = Changes { review: Review::Discarded, notes, ..view.manifest.list(dropped, most) };
        view.manifest.discard();

        // The mark comes first, so that a crash can't leave a pending view without its files. Renaming
        // needs no new inode.
        let mark = store.discard_mark(id);
        let marked = fs::rename(view.folder.join("review"), &mark).or_else(|_| fs::File::create(&mark).map(drop));
        marked.cannot(format_args!("discard the view of {id}"))?;
        // They hold what an apply has replaced. Without a manifest, nobody knows whether there was one.
        let blobs = (loaded.is_ok() && view.manifest.paths.is_empty()).then_some("blobs");
        for part in ["upper", "git", "work", "caches", "commits", "diffs"].into_iter().chain(blobs) {
            remove_tree(&view.folder.join(part)).cannot(format_args!("remove the view of {id}"))?;
        }
        // This only makes it smaller.
        if loaded.is_ok() {
            let _ = view.save();
        }
        Ok(changes)
    }

    /// Removes a view whose first run could not be started.
    pub fn remove(self) {
        if let Err(error) = remove_tree(&self.folder) {
            tracing::warn!("can't remove {}: {error}", self.folder.display());
        }
    }

    /// The changes at or beneath `path` that are not applied.
    pub fn pending<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        self.manifest.named(path).filter(|(_, record)| record.is_pending()).map(|(path, _)| path)
    }

    /// The paths of which the diff of `path` shows what the host has or had.
    pub fn shown_of_host<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        self.manifest.differences(path).filter(|(_, from, _)| from.is_some()).map(|(path, ..)| path)
    }

    pub(super) fn require_kept(&self) -> Result<()> {
        if self.manifest.review == Review::Discarded {
            let error = Code::NotFound.because(format_args!("the view of {} has been discarded", self.id));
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
        let text = serde_json::to_string(&self.manifest).map_err(|error| Code::Internal.because(error))?;
        write_atomically(&self.folder.join(MANIFEST), &text, 0o600)?;
        self.publish_state()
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

impl Drop for View {
    fn drop(&mut self) {
        let paths = std::mem::take(&mut self.manifest.paths).len();
        if paths.max(self.paths_loaded) > LARGE {
            release_free_memory();
        }
    }
}

fn load(folder: &Path) -> Result<Manifest> {
    let path = folder.join(MANIFEST);
    let read = || io::Result::Ok(serde_json::from_reader(io::BufReader::new(fs::File::open(&path)?))?);
    read().cannot(format_args!("read {}", path.display())).map_err(|error| error.fix("discard the view"))
}
