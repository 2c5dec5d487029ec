//! The paths that must stay covered in one sandbox, and putting a cover back where the host has
//! displaced it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_policy::git::UserConfig;
use cordon_policy::host::watcher::{ENTRIES, Event, Events, Subscription, WRITES};
use cordon_policy::paths::{Resolved, without_dots};
use cordon_policy::planner::{Guard, PlanContext, Planned};
use cordon_sandbox::plan::{Access, Cover, MountKind, Plan};
use cordon_sandbox::{Interior, Sight};
use nix::sys::inotify::AddWatchFlags as Kind;
use tokio_util::sync::CancellationToken;

use super::guarded::{Guarded, Stake};

const MAX_NOTES: usize = 20;
/// Each takes a descriptor.
const MAX_HELD_FILES: usize = 256;

pub struct Covers {
    pub interior: Arc<Interior>,
    pub events: Option<Arc<Subscription>>,
    /// Some folder can't be watched, so the covers must be checked again and again.
    pub has_blind_spot: bool,
    /// Fires when the run must be ended.
    breach: CancellationToken,
    plan: Arc<Plan>,
    state_folder: PathBuf,
    home: PathBuf,
    guarded: BTreeMap<PathBuf, Guarded>,
    /// Those that may have lost their cover.
    due: BTreeSet<PathBuf>,
    /// Those that get a new cover even if they have one.
    outdated: BTreeSet<PathBuf>,
    /// Covers that are put on what is there now, and not on whatever takes its place.
    passing: Vec<(PathBuf, Cover)>,
    /// For each lock of a git config: how often it has been closed by a writer.
    lock_writers: BTreeMap<PathBuf, usize>,
    /// Events that [`Self::restore`] has yet to return.
    unreturned: Events,
    has_newly_hidden: bool,
    has_begun: bool,
    notes: Vec<String>,
}

impl Covers {
    pub fn new(
        context: &PlanContext,
        planned: &Planned,
        interior: Arc<Interior>,
        events: Option<Arc<Subscription>>,
        breach: CancellationToken,
    ) -> Self {
        let plan = &planned.plan;
        let mut this = Self {
            interior,
            has_blind_spot: events.is_none(),
            events,
            breach,
            plan: Arc::clone(plan),
            state_folder: context.account().state_folder.clone(),
            home: context.account().home.path.clone(),
            guarded: BTreeMap::new(),
            due: BTreeSet::new(),
            outdated: BTreeSet::new(),
            passing: Vec::new(),
            lock_writers: BTreeMap::new(),
            unreturned: Events::default(),
            has_newly_hidden: false,
            has_begun: false,
            notes: Vec::new(),
        };
        let home = &context.account().home.path;
        let configs: BTreeSet<_> = planned
            .git
            .configs
            .iter()
            .flat_map(|config| UserConfig::files_of(&config.path, home))
            .collect();
        let configs: BTreeSet<_> = configs.iter().map(|path| without_dots(path)).collect();
        for mount in &plan.mounts {
            let path = &mount.path;
            let (cover, stake) = match &mount.kind {
                MountKind::Mask { .. } => (Cover::Mask(Vec::new()), Stake::File),
                MountKind::File(content) => (Cover::File(content.clone()), Stake::Nothing),
                MountKind::Redirect(copy) => (Cover::Link(copy.clone()), Stake::GitConfig),
                MountKind::TempOverlay { .. } => (Cover::ReadOnly, Stake::Hooks),
                MountKind::Host(_, Access::Read) if configs.contains(path) => {
                    (Cover::ReadOnly, Stake::GitConfig)
                }
                MountKind::Host(_, Access::Read) => (Cover::ReadOnly, Stake::File),
                _ => continue,
            };
            if this.add(path, cover, stake) {
                this.guarded
                    .entry(path.clone())
                    .and_modify(|it| it.was_covered = true);
            }
        }
        // Those that are absent, and so have no mount.
        planned
            .guards
            .all
            .iter()
            .for_each(|guard| this.add_guard(guard));
        this.has_newly_hidden = false;
        this
    }

    /// Covers what has been displaced since the sandbox was built. All that is there is trusted.
    pub fn begin(&mut self) {
        self.place_due();
        let at_stake = self
            .guarded
            .iter_mut()
            .filter(|(_, guarded)| guarded.is_at_stake());
        for (number, (path, guarded)) in at_stake.enumerate() {
            if number < MAX_HELD_FILES || guarded.is_git_config() {
                guarded.trust(path, || true);
            }
        }
        self.has_begun = true;
    }

    /// Judges what is still open. The sandbox's mounts are let go of.
    pub fn end(mut self) -> Vec<String> {
        self.take_events();
        for (path, mut guarded) in std::mem::take(&mut self.guarded) {
            let is_bare = guarded.is_at_stake() && self.interior.sight(&path) == Sight::Bare;
            if guarded.was_covered
                && (guarded.gap.is_open() || is_bare)
                && path.symlink_metadata().is_ok()
            {
                self.judge(&path, &mut guarded);
            }
        }
        self.notes
    }

    /// Why the run must be ended, if it must.
    pub fn failure(&self) -> Option<&String> {
        self.notes.last().filter(|_| self.breach.is_cancelled())
    }

    pub fn add_guard(&mut self, guard: &Guard) {
        let cover = if guard.hides() {
            Cover::Mask(Vec::new())
        } else {
            Cover::ReadOnly
        };
        let path = &guard.target.path;
        match self.guarded.get(path).map(|known| &known.cover) {
            None => _ = self.add(path, cover, Stake::File),
            Some(Cover::ReadOnly) if guard.hides() => self.set(path.clone(), cover),
            Some(_) => {}
        }
    }

    /// Gives `path` this cover, instead of any that it has.
    pub fn set(&mut self, path: PathBuf, cover: Cover) {
        match self.guarded.get_mut(&path) {
            Some(known) if known.cover == cover => return,
            Some(known) => known.cover = cover,
            None => _ = self.add(&path, cover, Stake::Nothing),
        }
        self.due.insert(path.clone());
        self.outdated.insert(path);
    }

    pub fn add_passing(&mut self, path: PathBuf, cover: Cover) {
        if self.interior.sight(&path) == Sight::Bare
            && !self.passing.iter().any(|(other, _)| *other == path)
        {
            self.passing.push((path, cover));
        }
    }

    /// Those that are there.
    pub fn hidden(&self) -> impl Iterator<Item = &PathBuf> {
        let masks = self
            .guarded
            .iter()
            .filter(|(_, it)| matches!(it.cover, Cover::Mask(_)));
        masks
            .map(|(path, _)| path)
            .filter(|path| self.interior.sight(path) != Sight::Nothing)
    }

    /// Whether a path has been hidden for the first time since the last call.
    pub fn take_newly_hidden(&mut self) -> bool {
        std::mem::take(&mut self.has_newly_hidden)
    }

    pub fn note(&mut self, note: String) {
        if self.notes.len() < MAX_NOTES && !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub fn watch(&mut self, folder: &Path) {
        self.watch_for(folder, WRITES);
    }

    pub fn check_all(&mut self) {
        self.due.extend(self.guarded.keys().cloned());
    }

    /// Covers what the events so far have displaced, and returns those events.
    pub fn restore(&mut self) -> Events {
        self.take_events();
        self.place_due();
        std::mem::take(&mut self.unreturned)
    }

    /// Returns when each path that was due is covered or absent.
    pub fn place_due(&mut self) {
        while self.due.len() + self.passing.len() > 0 && !self.breach.is_cancelled() {
            let mut covers = std::mem::take(&mut self.passing);
            let mut bare = Vec::new();
            for path in std::mem::take(&mut self.due) {
                let is_outdated = self.outdated.remove(&path);
                let is_bare = self.is_bare(&path);
                if let Some(guarded) = self.guarded.get(&path).filter(|_| is_bare || is_outdated) {
                    covers.push((path.clone(), guarded.cover.clone()));
                    bare.push((path, is_bare));
                }
            }
            if covers.is_empty() {
                return;
            }
            if let Err(error) = self.interior.cover(&covers) {
                return self.end_run(format_args!(
                    "{} can't be covered: {error}",
                    covers[0].0.display()
                ));
            }
            for (path, _) in &bare {
                self.guarded
                    .entry(path.clone())
                    .and_modify(|it| it.mount = None);
            }
            let bare: Vec<_> = bare
                .into_iter()
                .filter_map(|(path, was_bare)| was_bare.then_some(path))
                .collect();
            self.close_gaps(&bare);
        }
    }

    /// Each of `paths` has just been covered.
    fn close_gaps(&mut self, paths: &[PathBuf]) {
        // A file that no cover was on is most likely one that the run itself is making.
        let displaced = paths.iter().filter_map(|path| {
            let guarded = self
                .guarded
                .get(path)
                .filter(|it| it.was_covered && self.has_begun)?;
            Some((path.as_path(), guarded.forbids()?))
        });
        let displaced: Vec<_> = displaced.collect();
        if let Some(path) = (!displaced.is_empty())
            .then(|| self.interior.still_open(&displaced))
            .flatten()
        {
            self.guarded
                .entry(path.to_owned())
                .and_modify(|it| it.gap.is_foreign = true);
            // The content is judged when nothing can write it any more.
            return self.end_run(format_args!(
                "it opened {} just after the host had replaced that",
                path.display()
            ));
        }
        self.take_events();
        for path in paths {
            let is_bare_again = self.due.contains(path) && self.is_bare(path);
            let Some(mut guarded) = self.guarded.remove(path) else {
                continue;
            };
            if is_bare_again {
                guarded.gap.excuse_one_arrival();
            } else {
                if guarded.was_covered && self.has_begun {
                    self.judge(path, &mut guarded);
                }
                guarded.gap = Default::default();
                self.has_newly_hidden |=
                    !guarded.was_covered && matches!(guarded.cover, Cover::Mask(_));
                guarded.was_covered = true;
                guarded.trust(path, || self.interior.sight(path) != Sight::Bare);
            }
            let is_git_config = guarded.is_git_config();
            self.guarded.insert(path.clone(), guarded);
            if is_git_config {
                self.add_includes(path);
            }
        }
    }

    /// The user may have had `config` include further files.
    fn add_includes(&mut self, config: &Path) {
        for file in UserConfig::files_of(config, &self.home) {
            let file = Resolved::new(&file);
            if file.inode.is_some()
                && !self.guarded.contains_key(&file.path)
                && self.interior.is_writable(&file.path)
            {
                self.add(&file.path, Cover::ReadOnly, Stake::GitConfig);
            }
        }
    }

    fn judge(&mut self, path: &Path, guarded: &mut Guarded) {
        match guarded.judge(path, &self.state_folder) {
            Ok(notes) => notes.into_iter().for_each(|note| self.note(note)),
            // The host is replacing it again.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => self.end_run(format_args!(
                "{} may hold what it wrote, and can't be put right ({error}); check that file",
                path.display()
            )),
        }
    }

    fn end_run(&mut self, cause: std::fmt::Arguments<'_>) {
        self.notes.push(format!("the run was ended, since {cause}"));
        self.breach.cancel();
    }

    /// Returns whether the host's folder that holds `path` is in the sandbox, so that a change there
    /// can displace a cover.
    fn add(&mut self, path: &Path, cover: Cover, stake: Stake) -> bool {
        let plan = Arc::clone(&self.plan);
        let Some(around) = path.parent().and_then(|parent| plan.covering(parent)) else {
            return false;
        };
        let is_writable = matches!(around.kind, MountKind::Host(_, Access::Write));
        let stake = match (&around.kind, &cover) {
            (MountKind::Host(..), _) if is_writable => stake,
            (MountKind::Host(..), Cover::Mask(_) | Cover::File(_)) => Stake::Nothing,
            // The host can't displace a mount in a view, but git there needs stand-ins too.
            (
                MountKind::Overlay(_) | MountKind::Pin(_) | MountKind::Layered { .. },
                Cover::Mask(_) | Cover::File(_),
            ) => {
                self.guarded
                    .insert(path.to_owned(), Guarded::new(cover, Stake::Nothing));
                return true;
            }
            _ => return false,
        };
        for folder in path
            .ancestors()
            .skip(1)
            .take_while(|folder| folder.starts_with(&around.path))
        {
            let is_written = stake != Stake::Nothing && path.parent() == Some(folder);
            self.watch_for(folder, if is_written { WRITES } else { ENTRIES });
        }
        self.guarded
            .insert(path.to_owned(), Guarded::new(cover, stake));
        self.due.insert(path.to_owned());
        true
    }

    fn watch_for(&mut self, folder: &Path, kinds: Kind) {
        self.has_blind_spot |= self
            .events
            .as_ref()
            .is_none_or(|events| events.watch(folder, kinds).is_err());
    }

    fn is_bare(&mut self, path: &Path) -> bool {
        match (self.interior.sight(path), self.guarded.get_mut(path)) {
            // The host can rename a file that has another cover to this name.
            (Sight::Mount(id), Some(guarded)) => *guarded.mount.get_or_insert(id) != id,
            (sight, _) => sight == Sight::Bare,
        }
    }

    fn take_events(&mut self) {
        let Events {
            list,
            are_some_lost,
        } = self
            .events
            .as_ref()
            .map(|events| events.take())
            .unwrap_or_default();
        list.iter().for_each(|event| self.take_event(event));
        if are_some_lost {
            self.check_all();
        }
        self.unreturned.are_some_lost |= are_some_lost;
        self.unreturned.list.extend(list);
    }

    fn take_event(&mut self, event: &Event) {
        let Event { path, kind } = event;
        if path.extension().is_some_and(|end| end == "lock")
            && self
                .guarded
                .get(&path.with_extension(""))
                .is_some_and(Guarded::is_git_config)
        {
            // What git writes there becomes the config, and a run can write there too.
            let writers = self
                .lock_writers
                .entry(path.with_extension(""))
                .or_default();
            match *kind {
                Kind::IN_CREATE => *writers = 0,
                Kind::IN_CLOSE_WRITE => *writers += 1,
                Kind::IN_MOVED_TO => *writers += 2,
                _ => {}
            }
        }
        if let Some(guarded) = self.guarded.get_mut(path) {
            guarded.gap.note(*kind);
            guarded.gap.is_foreign |=
                event.is_arrival() && self.lock_writers.remove(path) > Some(1);
            // The host has written it in place, beneath its cover.
            if *kind == Kind::IN_CLOSE_WRITE && guarded.is_git_config() && !guarded.gap.is_open() {
                guarded.trust(path, || self.interior.sight(path) != Sight::Bare);
            }
        }
        if !event.is_arrival() {
            return;
        }
        let onwards = self
            .guarded
            .range::<Path, _>((Bound::Included(path.as_path()), Bound::Unbounded));
        let beneath: Vec<_> = onwards
            .map(|(inner, _)| inner.clone())
            .take_while(|inner| inner.starts_with(path))
            .collect();
        for inner in beneath {
            // The folders on the way to it are new ones.
            let mut folders: Vec<_> = inner
                .ancestors()
                .skip(1)
                .take_while(|folder| folder.starts_with(path))
                .collect();
            while let Some(folder) = folders.pop() {
                self.watch(folder);
            }
            self.due.insert(inner);
        }
    }
}
