//! Decides what a sandbox's file tree holds: the profile's grants, the sandbox's own folders, and what narrows them.

use std::fs;
use std::path::{Component, Path, PathBuf};

use super::guards::{Guards, Rule};
use super::hidden_in_git::TrackedHidden;
use super::layout::Layout;
use super::paths::Anchor;
use super::roots::is_reserved;
use super::{Cache, Config, Planner, Purpose, Resolved, hidden_in_git};
use crate::plan::{Access, Mount, MountKind, Source};
use crate::wire::{Code, Error, Result};

/// `$HOME` when the real home folder is on show.
const SPARE_HOME: &str = "/run/home";
const SYSTEM_BUS: &str = "/run/dbus/system_bus_socket";

pub struct Tree {
    pub mounts: Vec<Mount>,
    pub home: PathBuf,
    pub guards: Guards,
    pub tracked_hidden: Vec<TrackedHidden>,
    pub caches: Vec<Cache>,
    pub notes: Vec<String>,
}

pub fn lay_out(planner: &Planner<'_>, purpose: Purpose<'_>) -> Result<Tree> {
    let mut draft = Draft { planner, layout: Layout::default(), home_access: None };
    draft.grant_data(if purpose == Purpose::ReadFile { Access::Read } else { Access::Write })?;
    let mut home = PathBuf::new();
    if matches!(purpose, Purpose::Program | Purpose::Fixed) {
        draft.grant_runtime()?;
        home = draft.furnish();
    }
    draft.layout.simplify();
    if purpose == Purpose::Fixed {
        draft.show_host();
    }
    draft.seal_passages();
    draft.guard_git();
    let guards =
        Guards::find(planner, &|folder| draft.layout.access(folder).is_some() || draft.layout.grants_within(folder))?;
    let mut notes = draft.narrow(&guards);
    let hidden: Vec<_> = guards.all.iter().filter(|guard| guard.hides()).map(|guard| guard.target.clone()).collect();
    let private = draft.keep_private()?;
    if let Purpose::WriteFile(path) = purpose {
        draft.open_home_for(path);
    }
    let starts_hidden =
        purpose == Purpose::Program && hidden.iter().any(|target| planner.workspace.cwd.starts_with(&target.path));
    if starts_hidden || draft.is_masked(&planner.workspace.cwd) {
        let error = format!("{} is hidden from the profile {}", planner.workspace.cwd.display(), planner.profile.name);
        return Err(Code::AccessDenied.because(error));
    }
    let mut tracked_hidden = Vec::new();
    let mut caches = Vec::new();
    if purpose == Purpose::Program {
        tracked_hidden = hidden_in_git::accommodate(&mut draft.layout, &hidden, &mut notes);
        caches = draft.place_caches(&home, &[hidden, private].concat())?;
    }
    Ok(Tree { mounts: draft.layout.into_mounts(), home, guards, tracked_hidden, caches, notes })
}

struct Draft<'a> {
    planner: &'a Planner<'a>,
    layout: Layout,
    /// The access to the home folder's entries, if a grant is or holds it.
    home_access: Option<Access>,
}

impl Draft<'_> {
    fn grant_data(&mut self, most: Access) -> Result<()> {
        let planner = self.planner;
        let (writes, reads) =
            (planner.resolve(&planner.profile.files.write), planner.resolve(&planner.profile.files.read));
        let grants =
            writes.iter().map(|path| (path, Access::Write)).chain(reads.iter().map(|path| (path, Access::Read)));
        for (target, access) in grants {
            let writable =
                |link: &Path| writes.iter().any(|write| link.starts_with(&write.path) && !self.is_spared(write, link));
            if target.links.iter().any(|(link, _)| planner.is_in_a_root(link) || writable(link)) {
                continue;
            }
            if !planner.only_roots || planner.roots.holding(&target.path, planner.account).is_some() {
                self.grant(target, access.min(most))?;
                continue;
            }
            for root in planner.roots.iter().filter(|root| root.path.starts_with(&target.path)) {
                self.grant(root, access.min(most))?;
            }
        }
        for (target, access) in planner.extra {
            self.grant(target, *access)?;
        }
        for root in planner.roots.iter() {
            self.layout.link(&root.links);
        }
        // Git needs a linked worktree's folder just as it needs the work tree.
        if let Some(repository) = &planner.workspace.repository
            && let Some(access) = self.widest_access(&planner.workspace.path)
        {
            self.grant(&Resolved::new(&repository.common), access)?;
        }
        Ok(())
    }

    fn grant_runtime(&mut self) -> Result<()> {
        let planner = self.planner;
        for target in planner.resolve(&planner.profile.files.runtime) {
            let planted = |link: &Path| planner.is_in_a_root(link) || self.layout.access(link) == Some(Access::Write);
            if target.links.iter().any(|(link, _)| planted(link)) {
                continue;
            }
            match target.inode {
                // A home folder beneath /opt or /usr stays covered by the scratch one.
                Some(inode) if planner.account.home.path.starts_with(&target.path) && !is_reserved(&target.path) => {
                    self.layout.grant(&target.path, inode, Access::Read);
                }
                _ => self.grant(&target, Access::Read)?,
            }
        }
        Ok(())
    }

    /// Whether `path` is among the dot entries that a grant of the home folder leaves out.
    fn is_spared(&self, grant: &Resolved, path: &Path) -> bool {
        self.planner.account.home.path.starts_with(&grant.path) && self.planner.account.is_dot_path(path)
    }

    fn widest_access(&self, path: &Path) -> Option<Access> {
        path.ancestors().filter_map(|ancestor| self.layout.access(ancestor)).max()
    }

    fn grant(&mut self, target: &Resolved, access: Access) -> Result<()> {
        let (account, path) = (self.planner.account, &target.path);
        let Some(inode) = target.inode else { return Ok(()) };
        if is_reserved(path) {
            let error = Code::NotAllowed
                .because(format_args!("a sandbox has its own {}, and can't be given the host's", path.display()));
            return Err(error.fix("name the folders that the command needs"));
        }
        self.layout.link(&target.links);
        if account.uid.is_root() && path == Path::new("/etc") {
            let listed = self.planner.profile.files.etc_for_root.iter().map(|name| Resolved::beneath(path, name));
            return listed.filter(|entry| entry.path != *path).try_for_each(|entry| self.grant(&entry, Access::Read));
        }
        if *path != account.home.path {
            self.layout.grant(path, inode, access);
        }
        if account.home.path.starts_with(path) && account.home.is_folder() {
            self.grant_home(access);
        }
        Ok(())
    }

    /// Shows the home folder's entries one by one, without the dot entries, in a folder that is read-only.
    fn grant_home(&mut self, access: Access) {
        let account = self.planner.account;
        self.home_access = self.home_access.max(Some(access));
        self.layout.replace(&account.home.path, MountKind::Passage);
        for path in entries(&account.home.path).filter(|path| !account.is_dot_path(path)) {
            match (fs::read_link(&path), super::paths::inode(&path)) {
                (Ok(target), _) => self.layout.furnish(path, MountKind::Link(target)),
                (_, Some(inode)) => self.layout.grant(&path, inode, access),
                _ => {}
            }
        }
    }

    /// Adds what is the sandbox's own. Returns its `$HOME`.
    fn furnish(&mut self) -> PathBuf {
        let Planner { account, profile, workspace, .. } = self.planner;
        let scratch = || MountKind::Scratch { bytes: profile.limits.tmp_bytes() };
        self.layout.furnish("/proc", MountKind::Proc);
        self.layout.furnish("/dev", MountKind::Devices);
        self.layout.furnish("/dev/shm", scratch());
        self.layout.furnish("/tmp", scratch());
        self.layout.link(&account.home.links);
        if self.layout.access(&workspace.cwd).is_none() {
            self.layout.furnish(&workspace.cwd, MountKind::Passage);
        }

        let real = &account.home.path;
        let usable = !is_reserved(real) && (account.home.is_folder() || self.layout.access(real).is_none());
        if usable && self.layout.covering(real).is_none_or(|(place, _)| place != real) {
            self.layout.furnish(real, scratch());
            return real.clone();
        }
        // Tool chains are looked for under `$HOME`, so the spare one links to them.
        let spare = Path::new(SPARE_HOME);
        self.layout.furnish(spare, scratch());
        let mut linked: Vec<&Path> = Vec::new();
        for spec in profile.files.runtime.iter().chain(&profile.files.read).chain(&profile.files.write) {
            let target = real.join(&spec.rest);
            let overlaps = |other: &&Path| spec.rest.starts_with(other) || other.starts_with(&spec.rest);
            if spec.anchor == Anchor::Home
                && account.is_dot_path(&target)
                && target.exists()
                && !linked.iter().any(overlaps)
            {
                self.layout.furnish(spare.join(&spec.rest), MountKind::Link(target));
                linked.push(&spec.rest);
            }
        }
        spare.to_owned()
    }

    fn show_host(&mut self) {
        let host = &self.planner.profile.host;
        if let (Some(true), Resolved { path, inode: Some(inode), .. }) = (host.proc, Resolved::new(Path::new("/proc")))
        {
            self.layout.replace(&path, MountKind::Host(inode, Access::Read));
        }
        if let (Some(true), Resolved { path, inode: Some(inode), .. }) =
            (host.bus, Resolved::new(Path::new(SYSTEM_BUS)))
        {
            self.layout.replace(&path, MountKind::Socket(inode));
        }
    }

    fn seal_passages(&mut self) {
        let Planner { roots, workspace, account, .. } = self.planner;
        for path in roots.iter().map(|root| &root.path).chain([&workspace.path]) {
            if self.layout.covering(path).is_some_and(|(_, kind)| !matches!(kind, MountKind::Scratch { .. })) {
                self.layout.seal_way_to(path);
            }
        }
        if self.home_access.is_some() {
            self.layout.pin_parents(&account.home.path);
        }
    }

    /// Makes what git obeys in the workspace's own git folder read-only. `HostWatch` reports on the rest.
    fn guard_git(&mut self) {
        let Some(repository) = &self.planner.workspace.repository else { return };
        if self.layout.access(&repository.common) != Some(Access::Write) {
            return;
        }
        self.layout.pin_parents(&repository.common.join("config"));
        self.layout.pin(&repository.top.join(".git"));
        for path in repository.sensitive_paths() {
            let target = Resolved::near(&repository.top, &path);
            // A `.git` that is a link leads to the whole git folder, which must stay writable.
            if target.path != repository.common {
                self.layout.protect(&target);
            }
        }
    }

    /// Applies `hide` and `protect`. Returns a note for each folder that is hidden without a rule.
    fn narrow(&mut self, guards: &Guards) -> Vec<String> {
        for path in &guards.pinned {
            self.layout.pin(path);
        }
        for guard in guards.all.iter().filter(|guard| guard.target.inode.is_some()) {
            // With a link on the way gone, the next run's rule would no longer lead to the target.
            guard.target.links.iter().for_each(|(link, _)| self.layout.pin(link));
        }
        for guard in guards.all.iter().filter(|guard| !guard.hides()) {
            self.layout.protect(&guard.target);
        }
        let mut notes = Vec::new();
        for guard in guards.all.iter().filter(|guard| guard.hides()) {
            let path = &guard.target.path;
            if matches!(guard.rule, Rule::Unsearchable) && self.layout.access(path).is_some() {
                notes.push(format!(
                    "{} is hidden, since it can't be searched for what the profile hides or protects; \
                 the operator can run `chmod u+rx` on it",
                    path.display()
                ));
            }
            self.layout.hide(&guard.target);
        }
        notes
    }

    /// A cache gives way to whatever else the profile says of its place, and shows nothing that is `withheld`.
    fn place_caches(&mut self, home: &Path, withheld: &[Resolved]) -> Result<Vec<Cache>> {
        let (planner, mut caches) = (self.planner, Vec::<Cache>::new());
        let mut specs: Vec<_> = planner.profile.files.cache.iter().collect();
        specs.sort_by_key(|spec| &spec.rest);
        for spec in specs {
            let inside = if spec.anchor == Anchor::Home { home } else { Path::new("/") }.join(&spec.rest);
            let is_plain = spec.rest.components().all(|part| matches!(part, Component::Normal(_)));
            if !matches!(spec.anchor, Anchor::Home | Anchor::Top)
                || !is_plain
                || home.starts_with(&inside)
                || is_reserved(&inside)
            {
                let error = format!("the profile {} can't have {spec} as a cache", planner.profile.name);
                return Err(Code::InvalidArgument
                    .because(error)
                    .fix("name a tool's own folder, such as ~/.gradle/caches"));
            }
            let overlaps = |path: &Path, other: &Path| path.starts_with(other) || other.starts_with(path);
            // An agent may run on one of uv's Pythons, which an earlier run must not be able to change.
            if planner.extra.iter().any(|(granted, _)| granted.path.starts_with(planner.expand(spec).remove(0))) {
                continue;
            }
            let host = planner.resolve(std::slice::from_ref(spec)).remove(0);
            let host_copy = host.inode.filter(|inode| {
                inode.folder
                    && !host
                        .links
                        .iter()
                        .any(|(link, _)| planner.is_in_a_root(link) || self.layout.access(link) == Some(Access::Write))
                    && !withheld.iter().any(|withheld| overlaps(&host.path, &withheld.path))
                    && !planner.account.home.path.starts_with(&host.path)
            });
            let host_copy = host_copy.map(|inode| Source { path: host.path, inode });
            let is_on_show = host_copy.as_ref().is_some_and(|copy| copy.path == inside);
            if !caches.iter().any(|outer| inside.starts_with(&outer.inside)) && self.layout.vacate(&inside, is_on_show)
            {
                caches.push(Cache { name: spec.to_string(), inside, host_copy });
            }
        }
        Ok(caches)
    }

    fn is_masked(&self, path: &Path) -> bool {
        matches!(self.layout.covering(path), Some((_, MountKind::Mask { .. })))
    }

    /// Hides cordon's own folders, and refuses a plan that would still show one of its files. Returns all of these.
    fn keep_private(&mut self) -> Result<Vec<Resolved>> {
        let Planner { account, config, catalog, .. } = self.planner;
        let resolve = |path: &Path| Resolved::near(&account.home.path, path);
        let folders = Config::own_folders(account).map(resolve);
        for folder in &folders {
            if self.layout.access(&folder.path).is_some() && !self.planner.workspace.path.starts_with(&folder.path) {
                self.layout.hide(folder);
            }
        }
        let files = config.private_files(account).into_iter().chain(catalog.user_files().cloned());
        let all: Vec<_> = folders.into_iter().chain(files.map(|file| resolve(&file))).collect();
        for private in &all {
            let exposed = match (self.layout.covering(&private.path), private.inode) {
                // A mask on one file falls off when the host replaces that file.
                (Some((_, MountKind::Mask { folder })), _) => !folder,
                (Some((_, kind)), None) => kind.access() == Some(Access::Write),
                (covering, _) => covering.and_then(|(_, kind)| kind.access()).is_some(),
            };
            let redirectable = private.links.iter().any(|(link, _)| self.layout.access(link) == Some(Access::Write));
            if exposed || redirectable || self.layout.grants_within(&private.path) {
                return Err(self.exposure(&private.path));
            }
        }
        Ok(all)
    }

    fn exposure(&self, path: &Path) -> Error {
        let (path, profile) = (path.display(), &self.planner.profile.name);
        let error = format!(
            "{path} is where cordon keeps config, state or a secret, and the profile {profile} would expose it"
        );
        Code::NotAllowed
            .because(error)
            .fix("move it outside every root, or into a folder that the profile lists under `hide`")
    }

    /// A file tool may create or replace an entry of the home folder, which takes the folder itself.
    fn open_home_for(&mut self, path: &Path) {
        let account = self.planner.account;
        let home = &account.home;
        let at_top = path.parent() == Some(&home.path)
            || self.layout.covering(path).is_some_and(|(place, _)| *place == home.path);
        let is_narrowed = self.layout.access(path) != Some(Access::Write) && path.symlink_metadata().is_ok();
        if !at_top || is_narrowed || account.is_dot_path(path) || self.home_access != Some(Access::Write) {
            return;
        }
        let Some(inode) = home.inode else { return };
        let withheld: Vec<_> = entries(&home.path).filter(|entry| self.layout.access(entry).is_none()).collect();
        self.layout.release_files_in(&home.path);
        self.layout.replace(&home.path, MountKind::Host(inode, Access::Write));
        for entry in withheld {
            self.layout.hide(&Resolved { inode: super::paths::inode(&entry), path: entry, links: Vec::new() });
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
