//! Reports a run's changes to files that the host obeys, where no mount keeps them read-only.
//!
//! They are left writable because work needs them: a run may clone a repository, remove one, or edit a tracked hook.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::account::Account;
use super::flagged::environment_files;
use super::git::{Ignores, UserConfig, repositories_around};
use super::paths::Resolved;
use super::planned::Planned;
use crate::plan::{Access, MountKind, Plan};

const MAX_NOTES: usize = 10;
/// A config can name any folder for its hooks.
const MAX_FILES_IN_A_FOLDER: usize = 1000;

pub struct HostWatch {
    plan: Plan,
    plain_roots: Vec<PathBuf>,
    git_config: UserConfig,
    ignores: Ignores,
    /// The tops of the repositories whose files are in `before`.
    known: HashSet<PathBuf>,
    before: BTreeMap<PathBuf, (Reader, Vec<Stamp>)>,
}

/// Who obeys a file.
#[derive(Clone, Copy)]
enum Reader {
    Git,
    Shell,
}

/// A file's inode, size and time of change.
type Stamp = (u64, u64, i64, i64);

impl HostWatch {
    /// Notes how things are. `None` if the run can write nothing of the host's.
    pub fn begin(planned: &Planned, account: &Account) -> Option<Self> {
        if !planned.writes_host() {
            return None;
        }
        let mut watch = Self {
            plan: planned.plan.clone(),
            plain_roots: planned.guards.plain_roots.clone(),
            git_config: UserConfig::read(account),
            ignores: Ignores::default(),
            known: HashSet::new(),
            before: BTreeMap::new(),
        };
        for (path, reader) in watch.discover() {
            if watch.is_writable(&path) {
                watch.before.entry(path).or_insert_with_key(|path| (reader, stamps(path)));
            }
        }
        Some(watch)
    }

    /// A note for each one that has appeared or changed since.
    pub fn report(mut self) -> Vec<String> {
        for (path, reader) in self.discover() {
            if !self.before.contains_key(&path) && self.is_writable(&path) {
                self.before.insert(path, (reader, Vec::new()));
            }
        }
        let mut notes = Vec::new();
        let mut reported = BTreeSet::new();
        for (path, (reader, before)) in &self.before {
            let now = stamps(path);
            if now == *before || now.is_empty() || path.ancestors().any(|above| reported.contains(above)) {
                continue;
            }
            reported.insert(path.as_path());
            let what = if before.is_empty() && !path.is_dir() { "is new" } else { "has changed" };
            let effect = match reader {
                Reader::Git => "git on the host will obey it; check it before you run git there",
                Reader::Shell => "mise or direnv on the host may obey it in every folder beneath; check it first",
            };
            notes.push(format!("{} {what}, and {effect}", path.display()));
        }
        if notes.len() > MAX_NOTES {
            let more = notes.split_off(MAX_NOTES).len();
            notes.push(format!("{more} more files that the host obeys are new or have changed"));
        }
        notes
    }

    /// What the host obeys. A repository that an earlier call has found is not read again.
    fn discover(&mut self) -> Vec<(PathBuf, Reader)> {
        let is_writable = |path: &Path| self.plan.access(path) == Some(Access::Write);
        let mut of_git = self.git_config.obeyed_everywhere();
        for mount in &self.plan.mounts {
            let is_tree = matches!(mount.kind, MountKind::Host(inode, Access::Write) if inode.folder);
            if !is_tree || mount.path.parent().is_some_and(is_writable) {
                continue;
            }
            for repository in repositories_around(&mount.path, &mut self.ignores, &is_writable) {
                if self.known.insert(repository.top.clone()) {
                    of_git.extend(self.git_config.obeyed_in(&repository));
                }
            }
        }
        let of_shell =
            self.plain_roots.iter().filter(|root| is_writable(root)).flat_map(|root| environment_files(root));
        let of_git = of_git.into_iter().map(|path| (path, Reader::Git));
        of_git.chain(of_shell.map(|path| (path, Reader::Shell))).collect()
    }

    /// Whether the run can change what `path` leads to.
    fn is_writable(&self, path: &Path) -> bool {
        let Resolved { path, links, .. } = Resolved::new(path);
        let mut places = links.iter().map(|(link, _)| link).chain([&path]);
        places.any(|place| self.plan.access(place) == Some(Access::Write))
    }
}

/// Those of the files at `path` or beneath it, and of what the links among them lead to.
fn stamps(path: &Path) -> Vec<Stamp> {
    let entries = WalkDir::new(path).sort_by_file_name().into_iter().flatten().take(MAX_FILES_IN_A_FOLDER);
    let mut stamps = Vec::new();
    for entry in entries {
        if entry.file_type().is_dir() || (entry.depth() > 0 && entry.file_name().as_bytes().ends_with(b".sample")) {
            continue;
        }
        let target = entry.path_is_symlink().then(|| entry.path().metadata().ok()).flatten();
        let both = entry.path().symlink_metadata().into_iter().chain(target.filter(|target| !target.is_dir()));
        stamps.extend(both.map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())));
    }
    stamps
}
