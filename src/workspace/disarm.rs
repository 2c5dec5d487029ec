//! Takes out what a run has left for git on the host to run: hooks, a `commondir` that leads out of
//! its repository, and config keys that run or include something.
//!
//! This is for the git folders that no mount covers, since work needs them writable: a run may
//! clone a repository, move it or remove it. What was there when the run began is the user's own.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::git::{
    Entry, Repository, UserConfig, is_armed, is_work_tree_of, linked_work_tree, read_text, without,
};
use cordon_policy::host;
use cordon_policy::paths::{Resolved, open_parent};
use cordon_sandbox::plan::{Access, MountKind, Plan};

use super::aside::{Saved, give_owner_rights, move_into};
use crate::api::text::{listed, printable};

const CONFIGS: [&str; 2] = ["config", "config.worktree"];
/// Git holds the lock on a config for far less than this.
const LONGEST_LOCK: Duration = Duration::from_millis(250);

/// The files by which git runs something in one git folder, by their paths there.
type Triggers = BTreeMap<PathBuf, Saved>;

/// Knows what the user had when a run began.
pub struct Disarmer {
    plan: Arc<Plan>,
    /// Each with its inode, by which it is known after a move.
    git_folders: BTreeMap<PathBuf, (u64, Triggers)>,
    /// The files that the git folders' configs include, present or not.
    included: BTreeMap<PathBuf, Option<Saved>>,
    /// The git folder of each work tree.
    work_trees: BTreeMap<PathBuf, PathBuf>,
}

impl Disarmer {
    pub fn new(plan: &Arc<Plan>, repositories: &[Repository], home: &Path) -> Self {
        let mut this = Self {
            plan: Arc::clone(plan),
            git_folders: BTreeMap::new(),
            included: BTreeMap::new(),
            work_trees: repositories
                .iter()
                .map(|it| (it.top.clone(), it.own.clone()))
                .collect(),
        };
        for folder in this.writable_folders(repositories) {
            for file in UserConfig::files_of(&folder.join("config"), home) {
                if !CONFIGS.iter().any(|name| file == folder.join(name)) {
                    let file = Resolved::new(&file).path;
                    this.included.insert(file.clone(), Saved::of(&file));
                }
            }
            let known = (inode(&folder), this.triggers(&folder));
            this.git_folders.insert(folder, known);
        }
        this
    }

    /// Those that the run can write, and that were there when it began.
    pub fn git_folders(&self) -> impl Iterator<Item = &PathBuf> {
        self.git_folders.keys()
    }

    /// `repositories` are those that are there now. Returns notes.
    pub fn disarm(&self, repositories: &[Repository]) -> Vec<String> {
        let mut notes =
            Vec::from_iter(repositories.iter().filter_map(|it| self.disarm_pointer(it)));
        let folders = self.writable_folders(repositories).into_iter();
        for folder in folders.filter(|folder| !self.is_of_other_work_tree(folder)) {
            notes.extend(self.disarm_folder(&folder));
            notes.extend(self.remove_stale_lock(&folder));
        }
        for (file, before) in &self.included {
            let now = Saved::of(file)
                .filter(|now| Some(now) != before.as_ref() && self.is_writable(file));
            let beside = file.parent().unwrap_or(file);
            notes.extend(
                now.and_then(|now| self.disarm_config(beside, file, &now, before.as_ref())),
            );
        }
        notes
    }

    pub fn disarm_folder(&self, folder: &Path) -> Vec<String> {
        let before = self.known(folder);
        let mut notes = Vec::new();
        let mut hooks = Vec::new();
        for (name, now) in self.triggers(folder) {
            let path = folder.join(&name);
            let before = before.and_then(|files| files.get(&name));
            if Some(&now) == before || name.ends_with("config.lock") {
                continue;
            }
            if name.starts_with("hooks") {
                hooks.push(
                    replace(folder, &path, before)
                        .map_or_else(|error| stays(&path, &error), |place| moved(&path, &place)),
                );
            } else if name == Path::new("commondir") {
                let is_kept = leads_to_own_repository(folder, &now);
                notes.extend((!is_kept).then(|| set_aside(folder, &path, before, "it")));
            } else {
                notes.extend(self.disarm_config(folder, &path, &now, before));
            }
        }
        if !hooks.is_empty() {
            notes.push(format!(
                "git on the host would run hooks that came during this run: {}",
                listed(&hooks)
            ));
        }
        notes
    }

    /// For a place that later runs would take for one of the user's settings, and that was absent.
    pub fn disarm_new_source(&self, path: &Path) -> Option<String> {
        let Resolved { links, inode, .. } = Resolved::new(path);
        if let Some((link, _)) = links.first() {
            let moved = replace(link.parent()?, link, None)
                .map_or_else(|error| stays(link, &error), |place| moved(link, &place));
            return Some(format!(
                "a link that came during this run would show later runs what it leads to: {moved}"
            ));
        }
        let now = inode.and_then(|_| Saved::of(path))?;
        // It may be the settings of another program.
        now.content().and_then(Entry::parse_all)?;
        self.disarm_config(path.parent()?, path, &now, None)
    }

    /// What is set aside goes into `folder`.
    fn disarm_config(
        &self,
        folder: &Path,
        path: &Path,
        now: &Saved,
        before: Option<&Saved>,
    ) -> Option<String> {
        let copied = self.original_of_copy(now);
        let text = copied.as_deref().or(now.content());
        let Some((text, entries)) = text.and_then(|text| Some((text, Entry::parse_all(text)?)))
        else {
            return Some(set_aside(folder, path, before, "it"));
        };
        let own = before
            .and_then(Saved::content)
            .and_then(Entry::parse_all)
            .unwrap_or_default();
        let is_moved_tree = |entry: &Entry| {
            entry.key.parts() == ("core", "worktree") && is_work_tree_of(folder, entry.text())
        };
        let mut armed = entries;
        armed.retain(|entry| is_armed(entry) && !own.contains(entry) && !is_moved_tree(entry));
        if armed.is_empty() && copied.is_none() {
            return None;
        }
        let rest = without(text, &armed, &own).map(|content| Saved::File {
            content,
            mode: 0o644,
        });
        if armed.is_empty() {
            let repair = || {
                let (parent, name) = open_parent(path)?;
                rustix::fs::unlinkat(parent, name, rustix::fs::AtFlags::empty())?;
                rest.iter().try_for_each(|rest| rest.put_at(path))
            };
            return repair().err().map(|error| stays(path, &error));
        }
        let keys = listed(&Vec::from_iter(armed.iter().map(|entry| &entry.key)));
        Some(set_aside(folder, path, rest.as_ref().or(before), &keys))
    }

    /// In a run, the workspace's config is a link to a scratch copy, and `cp -r` copies that link.
    fn original_of_copy(&self, config: &Saved) -> Option<Vec<u8>> {
        let Saved::Link(target) = config else {
            return None;
        };
        let mut mounts = self.plan.mounts.iter();
        read_text(
            &mounts
                .find(|mount| mount.kind == MountKind::Redirect(target.clone()))?
                .path,
        )
    }

    /// A `.git` that leads to where the run can't write is not looked at, so it must not be new.
    fn disarm_pointer(&self, repository: &Repository) -> Option<String> {
        let Repository { top, own, .. } = repository;
        let pointer = top.join(".git");
        let is_doubtful = self.is_writable(&pointer)
            && !self.is_writable(own)
            && *own != pointer
            && self.work_trees.get(top) != Some(own)
            && !repository.is_linked_worktree();
        is_doubtful.then(|| set_aside(top, &pointer, None, "it"))
    }

    /// With one left behind, the user's `git config` and `git push -u` would fail.
    fn remove_stale_lock(&self, folder: &Path) -> Option<String> {
        let name = Path::new("config.lock");
        let lock = folder.join(name);
        let stamp = || {
            lock.symlink_metadata()
                .ok()
                .map(|it| (it.ino(), it.ctime(), it.ctime_nsec()))
        };
        let first = stamp().filter(|_| {
            self.known(folder)
                .is_none_or(|files| !files.contains_key(name))
        })?;
        std::thread::sleep(LONGEST_LOCK);
        (stamp()? == first).then(|| set_aside(folder, &lock, None, "it"))
    }

    fn known(&self, folder: &Path) -> Option<&Triggers> {
        let moved = || {
            let number = inode(folder);
            self.git_folders.values().find(|(then, _)| *then == number)
        };
        self.git_folders
            .get(folder)
            .or_else(moved)
            .map(|(_, triggers)| triggers)
    }

    /// Those that the run can write.
    fn triggers(&self, folder: &Path) -> Triggers {
        let hooks = folder.join("hooks");
        let mut paths: Vec<_> = CONFIGS
            .iter()
            .chain(&["commondir", "config.lock"])
            .map(|name| folder.join(name))
            .collect();
        if self.is_writable(&hooks) {
            paths.extend(hooks_in(&hooks));
        }
        let saved = |path: PathBuf| {
            let saved = Saved::of(&path).filter(|_| self.is_writable(&path))?;
            Some((path.strip_prefix(folder).ok()?.to_owned(), saved))
        };
        paths.into_iter().filter_map(saved).collect()
    }

    fn writable_folders(&self, repositories: &[Repository]) -> BTreeSet<PathBuf> {
        let all = repositories.iter().flat_map(Repository::all_git_folders);
        // A folder in `worktrees` can be a link.
        all.map(|folder| Resolved::new(&folder).path)
            .filter(|folder| self.is_writable(folder))
            .collect()
    }

    /// Such a folder is read-only in the run, so what has changed there is the user's.
    fn is_of_other_work_tree(&self, folder: &Path) -> bool {
        folder.ancestors().any(|own| {
            let top = linked_work_tree(own).filter(|top| !self.is_writable(top));
            top.and_then(|top| Repository::of_work_tree(&top))
                .is_some_and(|it| it.own == own)
        })
    }

    fn is_writable(&self, path: &Path) -> bool {
        self.plan.access(path) == Some(Access::Write)
    }
}

/// The files beneath `hooks`, or itself if it is no folder.
pub fn hooks_in(hooks: &Path) -> Vec<PathBuf> {
    // Git can run a hook in a folder that can't be listed.
    if let Ok((folder, _)) = open_parent(&hooks.join("any")) {
        give_owner_rights(&folder);
    }
    match host::entry(hooks) {
        Ok(found) if found.is_dir() => host::files_beneath(hooks)
            .filter(|file| !file.as_os_str().as_bytes().ends_with(b".sample"))
            .collect(),
        Ok(_) => vec![hooks.to_owned()],
        Err(_) => Vec::new(),
    }
}

/// As in a work tree that git has added, or is about to.
fn leads_to_own_repository(folder: &Path, commondir: &Saved) -> bool {
    let repository = folder
        .parent()
        .filter(|parent| parent.ends_with("worktrees"))
        .and_then(Path::parent);
    repository
        .zip(commondir.content())
        .is_some_and(|(repository, text)| {
            let line = text.strip_suffix(b"\n").unwrap_or(text);
            let target = Resolved::beneath(folder, Path::new(OsStr::from_bytes(line)));
            text.is_empty() || (target.path == repository && target.links.is_empty())
        })
}

/// Moves `path` into `folder`, and puts `instead` in its place. Returns a note on `what` git would
/// have obeyed.
pub fn set_aside(folder: &Path, path: &Path, instead: Option<&Saved>, what: &str) -> String {
    let outcome = replace(folder, path, instead)
        .map_or_else(|error| stays(path, &error), |place| moved(path, &place));
    format!("a file changed during this run, and git on the host would obey {what}: {outcome}")
}

fn replace(folder: &Path, path: &Path, instead: Option<&Saved>) -> io::Result<PathBuf> {
    let place = move_into(folder, path)?;
    instead
        .map_or(Ok(()), |instead| instead.put_at(path))
        .map(|()| place)
}

fn moved(path: &Path, place: &Path) -> String {
    printable(
        &format!("{} is set aside as {}", path.display(), place.display()),
        false,
    )
}

fn stays(path: &Path, error: &io::Error) -> String {
    printable(
        &format!(
            "{} can't be put right ({error}), so check it before you run git there",
            path.display()
        ),
        false,
    )
}

fn inode(folder: &Path) -> u64 {
    host::entry(folder).map_or(0, |found| found.ino())
}
