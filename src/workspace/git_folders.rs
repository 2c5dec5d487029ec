//! Follows the git folders that a run can write, since the user's git works in them meanwhile.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_policy::git::{Changes, Entry, MAX_TEXT_BYTES, Repository, linked_work_tree, read_text};
use cordon_policy::host::watcher::Event;
use cordon_policy::paths::{Resolved, read_plain_file};
use cordon_policy::planner::{ConfigCopy, Planned};
use cordon_sandbox::Interior;
use cordon_sandbox::plan::SETUP_FOLDER;
use nix::sys::inotify::AddWatchFlags as Kind;

use super::disarm::Disarmer;

pub struct GitFolders {
    disarmer: Arc<Disarmer>,
    planned: Arc<Planned>,
    /// Those of the workspaces.
    repositories: Vec<Repository>,
    /// Those that the user's `git status` in the workspace would obey.
    followed: BTreeSet<PathBuf>,
}

/// What is to be done after a look.
#[derive(Default)]
pub struct Findings {
    pub to_watch: Vec<PathBuf>,
    /// The git folders of work trees that the run can't write.
    pub of_others: Vec<PathBuf>,
    pub notes: Vec<String>,
}

impl GitFolders {
    pub fn new(
        disarmer: Arc<Disarmer>,
        planned: &Arc<Planned>,
        repositories: Vec<Repository>,
    ) -> Self {
        Self {
            disarmer,
            planned: Arc::clone(planned),
            repositories,
            followed: BTreeSet::new(),
        }
    }

    /// Before the command starts.
    pub fn begin(&mut self, interior: &Interior) -> Findings {
        let mut findings = Findings::default();
        let known = self.disarmer.git_folders();
        findings.of_others.extend(
            known
                .filter(|folder| is_anothers(folder, interior))
                .cloned(),
        );
        let own = self
            .repositories
            .iter()
            .flat_map(Repository::all_git_folders);
        for folder in Vec::from_iter(own) {
            self.follow(folder, interior, &mut findings);
        }
        findings
    }

    /// Whether `event` can have changed what git obeys.
    pub fn minds(&self, event: &Event) -> bool {
        // A file is judged once it is whole. A link and a folder are whole at once.
        let is_whole = || {
            event
                .kind
                .intersects(Kind::IN_CLOSE_WRITE | Kind::IN_MOVED_TO)
                || (event.is_arrival()
                    && event.path.symlink_metadata().is_ok_and(|it| !it.is_file()))
        };
        let is_trigger = |inner: &Path| {
            let names = ["config", "config.worktree", "commondir", "gitdir", "index"];
            names.iter().any(|name| inner == Path::new(name))
                || inner.starts_with("hooks")
                || (inner.starts_with("worktrees") && inner.iter().count() <= 2)
        };
        let mut folders = event
            .path
            .ancestors()
            .skip(1)
            .take(2)
            .filter(|above| self.followed.contains(*above));
        folders.any(|folder| event.path.strip_prefix(folder).is_ok_and(is_trigger)) && is_whole()
    }

    /// Disarms them now, since a shell's prompt may run git long before the run ends.
    pub fn look(&mut self, interior: &Interior) -> Findings {
        let mut findings = Findings::default();
        for config in &self.planned.git.configs {
            carry_moved_work_tree(config, interior);
        }
        let mut repositories = self.repositories.clone();
        let mut position = 0;
        while let Some(tops) = repositories.get(position).map(Repository::gitlinks) {
            let plain = tops
                .iter()
                .filter(|top| Resolved::new(top).links.is_empty());
            repositories.extend(plain.filter_map(|top| Repository::of_work_tree(top)));
            position += 1;
        }
        for folder in repositories.iter().flat_map(Repository::all_git_folders) {
            if is_anothers(&folder, interior) {
                findings.of_others.push(folder.clone());
            } else if interior.is_writable(&folder) {
                findings.notes.extend(self.disarmer.disarm_folder(&folder));
            }
            self.follow(folder, interior, &mut findings);
        }
        findings
    }

    fn follow(&mut self, folder: PathBuf, interior: &Interior, findings: &mut Findings) {
        if interior.is_writable(&folder) {
            let inner = ["hooks", "worktrees"].map(|name| folder.join(name));
            findings.to_watch.extend(
                inner
                    .into_iter()
                    .filter(|inner| interior.is_writable(inner)),
            );
            findings.to_watch.push(folder.clone());
            self.followed.insert(folder);
        }
    }
}

/// Whether `folder` has the `HEAD` and index of a work tree that the host has, and the run can't
/// write. Git in the run may take that for gone.
fn is_anothers(folder: &Path, interior: &Interior) -> bool {
    linked_work_tree(folder).is_some_and(|top| top.is_dir() && !interior.is_writable(&top))
}

/// After `git mv` of a submodule, git on the host fails until it has the new `core.worktree`.
fn carry_moved_work_tree(config: &ConfigCopy, interior: &Interior) -> Option<()> {
    const KEY: (&str, &str) = ("core", "worktree");
    let place = Path::new(SETUP_FOLDER).join(&config.copy);
    let (root, place) = interior.at(&place);
    let copy = Entry::parse_all(&read_plain_file(root, place, MAX_TEXT_BYTES).ok()?)?;
    copy.iter().find(|entry| entry.key.parts() == KEY)?;
    let host = Entry::parse_all(&read_text(&config.path)?)?;
    // After a failure, it is tried again when the run ends.
    Changes::between(host, copy)
        .of_key(KEY)
        .carry_to(&config.path, &[])
        .ok()
        .map(drop)
}
