//! Gives a view a private tree, as the workspace is now, and takes it away when nothing is pending.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cordon_policy::config::{Account, Profile};
use cordon_policy::git::Repository;
use cordon_policy::planner::{self, PlanContext, Purpose, ViewLayers};
use cordon_sandbox::plan::{MountKind, Source};

use super::super::manifest::History;
use super::sweep::{SNAPSHOT, SPARE, sweep_now, workspace_folder};
use super::view::{BASE, Layer, TREE, View};
use crate::api::{Code, Context, Name, Result};
use crate::store::{Lock, StagingDir, remove_tree};
use crate::workspace::snapshot::{
    Camera, Checkout, EMPTY, Hash, IgnoreRules, Objects, Progress, Snapshot, Snapshots, Stored,
    Tree, Usage, await_tick,
};

/// A lock on the index that is older is that of a commit which waits for its message, or is stale.
const LONGEST_SWITCH: Duration = Duration::from_secs(3);
/// How long it waits for a moment in which git is still.
const PATIENCE: Duration = Duration::from_secs(20);

/// A tree that is not yet the view's. Dropping it removes it.
pub struct NewTree {
    staging: StagingDir,
    base: Snapshots,
    pub repositories: Vec<Repository>,
    objects: Objects,
}

/// The folders of one layer.
struct Folders {
    layer: Layer,
    host: Tree,
    upper: Tree,
    lower: Tree,
}

struct Builder<'a> {
    view: &'a View,
    account: &'a Account,
    objects: &'a Objects,
    progress: &'a Progress,
    hidden: &'a [PathBuf],
    folders: Vec<Folders>,
}

impl View {
    /// `context` is that of the run that needs the tree, and says what is hidden.
    pub(in crate::review) fn make_tree(
        &mut self,
        context: &PlanContext,
        start: Option<Hash>,
        progress: &Progress,
    ) -> Result<NewTree> {
        let planned = planner::plan(context)?;
        if context.purpose != Purpose::ReadFile {
            context.require_whole_workspace(planned.plan.access(self.workspace()))?;
        }
        let masks = planned
            .plan
            .mounts
            .iter()
            .filter(|it| matches!(it.kind, MountKind::Mask { .. }));
        let hidden: Vec<_> = masks.map(|mask| mask.path.clone()).collect();
        let own = context.workspaces().find(|it| it.path == self.workspace());
        let repository = own.and_then(|it| it.repository.as_ref());
        self.manifest.git_dir = repository.map(|it| Name(it.own.clone()));

        let staging = self.store.staging_dir()?;
        let tree = staging.path.join(TREE);
        let built = self.objects().and_then(|objects| {
            let built = self.build(&tree, context.account(), &objects, progress, &hidden, start)?;
            Ok((built, objects))
        });
        match built {
            Ok(((base, repositories), objects)) => Ok(NewTree {
                staging,
                base,
                repositories,
                objects,
            }),
            Err(error) => {
                // The disk may be full, and half a copy is of no use.
                drop(staging);
                sweep_now(&self.store, None);
                let step = format_args!("copy {} for review", self.workspace().display());
                match error.kind() {
                    io::ErrorKind::ResourceBusy => Err(Code::Busy.because(error).fix("try again")),
                    io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Err(error)
                        .cannot(step)
                        .map_err(|error| error.fix("discard views that you don't need, or move cordon's state with XDG_STATE_HOME")),
                    _ => Err(error).cannot(step),
                }
            }
        }
    }

    fn build(
        &self,
        tree: &Path,
        account: &Account,
        objects: &Objects,
        progress: &Progress,
        hidden: &[PathBuf],
        start: Option<Hash>,
    ) -> io::Result<(Snapshots, Vec<Repository>)> {
        let own = workspace_folder(&self.store, self.workspace());
        fs::create_dir_all(&own)?;
        // Without these, everything is read and copied.
        let _ = fs::rename(own.join(SPARE), tree);
        let earlier = Snapshots::load(&own.join(SNAPSHOT)).unwrap_or_default();

        let open = |layer: Layer| {
            io::Result::Ok(Folders {
                host: Tree::open(&layer.host)?,
                upper: Tree::open_or_create(&tree.join(layer.upper))?,
                lower: Tree::open_or_create(&tree.join(layer.lower))?,
                layer,
            })
        };
        let folders = self
            .layers()
            .into_iter()
            .map(open)
            .collect::<io::Result<_>>()?;
        let builder = Builder {
            view: self,
            account,
            objects,
            progress,
            hidden,
            folders,
        };
        if let Some(root) = start {
            let (taken, repositories) = builder.load(root)?;
            return Ok((
                builder.check_out(&taken, &tree.join(BASE), &repositories)?,
                repositories,
            ));
        }
        let attempt = |earlier| {
            let (taken, repositories) = builder.take_when_still(earlier)?;
            let base = builder.check_out(&taken, &tree.join(BASE), &repositories)?;
            taken.save(&own.join(SNAPSHOT))?;
            io::Result::Ok((base, repositories))
        };
        match attempt(earlier) {
            // Reading every file again replaces the damaged objects.
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                attempt(Snapshots::default())
            }
            other => other,
        }
    }

    /// Makes `new` the view's tree, with the changes that the view has kept.
    pub(in crate::review) fn adopt_tree(
        &mut self,
        new: NewTree,
        mut histories: Vec<History>,
    ) -> Result<()> {
        let tree = new.staging.path.join(TREE);
        if self.manifest.unfetched {
            // Those commits are among what it has kept.
            for earlier in &self.manifest.histories {
                let same = histories.iter_mut().filter(|it| it.top == earlier.top);
                same.for_each(|history| history.start = earlier.start.clone());
            }
        }
        self.manifest.histories = histories;
        self.manifest.hidden = new.base.hidden().map(Name).collect();
        let snapshot = new.base.of(self.workspace()).unwrap_or(&EMPTY);
        let step = format!("set up the view of {}", self.id);
        self.rebase(snapshot, &tree, &new.objects).cannot(&step)?;
        new.base.save(&self.folder.join(BASE)).cannot(&step)?;
        self.save()?;
        fs::rename(&tree, self.folder.join(TREE)).cannot(&step)?;
        self.layers_folder = self.folder.join(TREE);
        self.lay_kept_over_tree().cannot(step)
    }

    /// Makes the view ready for its next run. Returns the overlays for that run's plan.
    pub(in crate::review) fn begin_run(&mut self, profile: &Profile) -> Result<ViewLayers> {
        remove_tree(&self.folder.join("work")).cannot("clear the overlay's work folder")?;
        let mut layers = self.read_only_layers(profile)?;
        for (number, (_, overlay)) in layers.overlays.iter_mut().enumerate() {
            let work = self.folder.join("work").join(number.to_string());
            fs::create_dir_all(&work).cannot(format_args!("create {}", work.display()))?;
            overlay.upper = Some((overlay.lower.remove(0), Source::at(work)?));
        }
        self.manifest.is_running = true;
        self.save()?;
        // Or a change could leave a file's stamp as it is.
        await_tick();
        Ok(layers)
    }

    /// If nothing is pending, leaves the tree for the workspace's next view.
    pub(in crate::review) fn give_up_tree(&mut self) {
        if self.has_tree()
            && !self.manifest.is_running
            && !self.manifest.has_pending()
            && let Err(error) = self.move_tree_to_spare()
        {
            tracing::warn!("the view of {} keeps its tree: {error}", self.id);
        }
    }

    fn move_tree_to_spare(&mut self) -> io::Result<()> {
        let tree = self.layers_folder.clone();
        let Some(_no_reader) = Lock::take_within(&tree, Duration::from_secs(2))? else {
            return Ok(());
        };
        let staging = self.store.staging_dir().map_err(io::Error::other)?;
        remove_tree(&tree.join(BASE))?;
        fs::hard_link(self.folder.join(BASE), tree.join(BASE))?;
        let moved = self
            .keep_from_tree()
            .and_then(|()| fs::rename(&tree, staging.path.join(TREE)));
        if let Err(error) = moved {
            return self.lay_kept_over_tree().and(Err(error));
        }
        self.layers_folder = self.folder.clone();
        // If there is a spare already, this one goes with `staging`.
        let spare = workspace_folder(&self.store, self.workspace()).join(SPARE);
        let _ = fs::rename(staging.path.join(TREE), spare);
        // It tells the user's uncommitted work from the run's, should the commits land later.
        if self.manifest.histories.iter().all(|it| it.head == it.start) {
            fs::remove_file(self.folder.join(BASE))?;
        }
        Ok(())
    }
}

impl NewTree {
    /// The overlays that show it read-only.
    pub fn layers(&self, view: &View) -> Result<ViewLayers> {
        let mut stand_in = View::unread(&view.store, view.id, None);
        stand_in.manifest.workspace = view.manifest.workspace.clone();
        stand_in.manifest.git_dir = view.manifest.git_dir.clone();
        stand_in.layers_folder = self.staging.path.join(TREE);
        stand_in.bare_layers()
    }
}

impl Builder<'_> {
    /// Takes snapshots and links their bulk, until git has not moved meanwhile.
    fn take_when_still(&self, mut earlier: Snapshots) -> io::Result<(Snapshots, Vec<Repository>)> {
        let mut first_done = None;
        loop {
            let (taken, repositories) = self.take(&earlier)?;
            let waited = first_done.map_or(Duration::ZERO, |time: Instant| time.elapsed());
            let layers = || {
                self.folders
                    .iter()
                    .zip(taken.0.iter().map(|(_, snapshot)| snapshot))
            };
            let mut is_still = true;
            for (folders, snapshot) in layers() {
                is_still &= waited > LONGEST_SWITCH || !snapshot.is_git_busy(&folders.host);
                is_still &= self.checkout(folders, snapshot).link_bulk()?;
            }
            for (folders, snapshot) in layers() {
                is_still &= snapshot.is_git_unchanged(&folders.host)?;
            }
            if is_still {
                return Ok((taken, repositories));
            }
            if waited > PATIENCE {
                let cause = "git keeps changing the workspace, so no view of it can be made";
                return Err(io::Error::new(io::ErrorKind::ResourceBusy, cause));
            }
            first_done.get_or_insert_with(Instant::now);
            earlier = taken;
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    fn take(&self, earlier: &Snapshots) -> io::Result<(Snapshots, Vec<Repository>)> {
        let own = self.view.manifest.repository();
        let locate = |path: &Path| Some(path.to_owned());
        let mut rules =
            IgnoreRules::new(self.view.workspace(), own.as_ref(), self.account, &locate);
        let mut taken = Snapshots::default();
        for Folders { layer, host, .. } in &self.folders {
            let hidden = self
                .hidden
                .iter()
                .flat_map(|path| path.strip_prefix(&layer.host));
            let hidden = &hidden.map(OsString::from).collect();
            let camera = Camera {
                host,
                usage: Usage::View { hidden },
                git_folder: own
                    .as_ref()
                    .and_then(|it| it.common.strip_prefix(&layer.host).ok()),
            };
            let earlier = earlier.of(&layer.host).unwrap_or(&EMPTY);
            let snapshot = camera.take(&mut rules, earlier, self.objects, self.progress)?;
            taken.0.push((layer.host.clone().into(), snapshot));
        }
        let repositories = self.repositories_in(&taken, &rules);
        Ok((taken, repositories))
    }

    /// The state of a checkpoint, over the bulk that the workspace has now.
    fn load(&self, root: Hash) -> io::Result<(Snapshots, Vec<Repository>)> {
        let stored = Stored::all(self.objects, root)?;
        let mut taken = Snapshots::default();
        for folders in &self.folders {
            let host = &folders.layer.host;
            let own = stored.iter().find(|it| it.folder == *host);
            let own = own.ok_or_else(|| io::Error::other("the checkpoint lacks its git folder"))?;
            let hidden = self.hidden.iter().flat_map(|path| path.strip_prefix(host));
            let snapshot = own
                .to_snapshot()?
                .for_view(hidden.map(OsString::from).collect());
            self.checkout(folders, &snapshot).link_bulk()?;
            taken.0.push((host.clone().into(), snapshot));
        }
        let own = self.view.manifest.repository();
        let locate = |path: &Path| Some(path.to_owned());
        let rules = IgnoreRules::new(self.view.workspace(), own.as_ref(), self.account, &locate);
        let repositories = self.repositories_in(&taken, &rules);
        Ok((taken, repositories))
    }

    /// The workspace's own comes first.
    fn repositories_in(&self, taken: &Snapshots, rules: &IgnoreRules<'_>) -> Vec<Repository> {
        let own = self.view.manifest.repository();
        let tops = taken.0[0].1.work_trees();
        let found = tops.filter_map(|top| rules.repository_at(top));
        let inner = found.filter(|it| Some(it) != own.as_ref() && self.layer_of(&it.own).is_some());
        own.clone().into_iter().chain(inner).collect()
    }

    fn check_out(
        &self,
        taken: &Snapshots,
        earlier_base: &Path,
        repositories: &[Repository],
    ) -> io::Result<Snapshots> {
        let layers = self.folders.iter().zip(&taken.0);
        let checkouts: Vec<_> = layers
            .map(|(folders, (_, snapshot))| self.checkout(folders, snapshot))
            .collect();
        let had = Snapshots::load(earlier_base).unwrap_or_default();
        let mut base = Snapshots::default();
        for (checkout, (folder, _)) in checkouts.iter().zip(&taken.0) {
            let had = had.of(folder.as_ref()).unwrap_or(&EMPTY);
            base.0.push((folder.clone(), checkout.copy(had)?));
        }
        drop(had);
        for Repository { top, own, .. } in repositories {
            if let (Some((layer, inner)), Ok(top)) =
                (self.layer_of(own), top.strip_prefix(self.view.workspace()))
            {
                checkouts[layer].adapt_index(
                    &inner.join("index"),
                    top,
                    &taken.0[0].1,
                    &base.0[0].1,
                )?;
            }
        }
        for (checkout, (_, copied)) in checkouts.iter().zip(&mut base.0) {
            checkout.finish(copied)?;
        }
        Ok(base)
    }

    fn checkout<'a>(&'a self, folders: &'a Folders, wanted: &'a Snapshot) -> Checkout<'a> {
        let Folders {
            host, upper, lower, ..
        } = folders;
        Checkout {
            host,
            upper,
            lower,
            objects: self.objects,
            progress: self.progress,
            wanted,
        }
    }

    /// The number of the layer that holds the absolute `path`, and its path there.
    fn layer_of<'p>(&self, path: &'p Path) -> Option<(usize, &'p Path)> {
        let mut layers = self.folders.iter().enumerate();
        layers.find_map(|(number, it)| Some((number, path.strip_prefix(&it.layer.host).ok()?)))
    }
}
