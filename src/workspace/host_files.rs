//! The files that the host obeys, where no mount keeps them read-only: which they are before a run,
//! and what is left to report once they are [disarmed](super::disarm).
//!
//! A tracked hook or a script that a config names is a project file like any other, so its change
//! stays.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cordon_policy::config::Account;
use cordon_policy::git::{Repository, Search, UserConfig, is_harmless};
use cordon_policy::host::{self, Basis, Memo};
use cordon_policy::paths::Resolved;
use cordon_policy::planner::{Planned, environment_files};
use cordon_sandbox::plan::{Access, MountKind, Plan};

use super::disarm::Disarmer;
use super::hidden_in_git::CLOCK_TICK;

const MAX_NOTES: usize = 10;
/// A config can name any folder for its hooks.
const MAX_FILES_IN_A_FOLDER: usize = 1000;

/// The files that the host obeys, as they were at one moment.
#[derive(Clone)]
struct HostFiles {
    plan: Arc<Plan>,
    plain_roots: Vec<PathBuf>,
    git_config: Arc<UserConfig>,
    search: Search,
    disarmer: Arc<Disarmer>,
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

/// Compares those files before and after one run.
pub struct HostWatch {
    began: SystemTime,
    before: Arc<HostFiles>,
    basis: Basis,
}

impl HostWatch {
    /// `None` if the run can write nothing of the host's.
    pub fn begin(planned: &Planned, account: &Account) -> Option<Self> {
        type Key = (Arc<Plan>, Vec<PathBuf>);
        static KNOWN: Memo<Key, Arc<HostFiles>> = Memo::new();

        let plan = Some(&planned.plan).filter(|plan| plan.writes_host())?;
        let roots = &planned.guards.plain_roots;
        let look = || HostFiles::now(plan, roots, account).into();
        let (before, basis) = KNOWN.get((Arc::clone(plan), roots.clone()), look);
        Some(Self {
            began: SystemTime::now(),
            before,
            basis,
        })
    }

    pub fn disarmer(&self) -> Arc<Disarmer> {
        Arc::clone(&self.before.disarmer)
    }

    /// Disarms what has appeared or changed since, and returns notes.
    pub fn settle(self) -> Vec<String> {
        if self.basis.holds() {
            return Vec::new();
        }
        Arc::unwrap_or_clone(self.before).settle(self.began)
    }
}

impl HostFiles {
    fn now(plan: &Arc<Plan>, plain_roots: &[PathBuf], account: &Account) -> Self {
        let is_writable = |path: &Path| plan.access(path) == Some(Access::Write);
        let mut search = Search::default();
        let mut repositories = Vec::new();
        for mount in &plan.mounts {
            let is_tree =
                matches!(mount.kind, MountKind::Host(inode, Access::Write) if inode.folder);
            if is_tree && !mount.path.parent().is_some_and(is_writable) {
                repositories.extend_from_slice(search.around(&mount.path, &is_writable));
            }
        }
        let mut watch = Self {
            plan: Arc::clone(plan),
            plain_roots: plain_roots.to_vec(),
            git_config: UserConfig::read(&account.home.path, account.config_home()).into(),
            search,
            disarmer: Disarmer::new(plan, &repositories, &account.home.path).into(),
            known: HashSet::new(),
            before: BTreeMap::new(),
        };
        for (path, reader) in watch.obeyed(repositories) {
            watch
                .before
                .entry(path)
                .or_insert_with_key(|path| (reader, stamps(path)));
        }
        watch
    }

    /// What the host obeys and the run can change. A repository that an earlier call has had is not
    /// read again.
    fn obeyed(&mut self, repositories: Vec<Repository>) -> Vec<(PathBuf, Reader)> {
        let new = repositories
            .iter()
            .filter(|repository| self.known.insert(repository.top.clone()));
        let each = new.map(|repository| self.git_config.obeyed_in(repository));
        let of_git: BTreeSet<_> = each
            .flatten()
            .chain(self.git_config.obeyed_everywhere())
            .collect();
        let writable_roots = self
            .plain_roots
            .iter()
            .filter(|root| self.is_writable(root));
        let of_shell = writable_roots
            .flat_map(|root| environment_files(root))
            .map(|path| (path, Reader::Shell));
        let all = of_git
            .into_iter()
            .map(|path| (path, Reader::Git))
            .chain(of_shell);
        all.filter(|(path, _)| self.is_writable(path)).collect()
    }

    /// Disarms what has appeared or changed since. Returns notes on that, and on what stays.
    fn settle(mut self, began: SystemTime) -> Vec<String> {
        let repositories = self
            .search
            .again(&|path| self.plan.access(path) == Some(Access::Write));
        let mut notes = self.disarmer.disarm(&repositories);
        // The user may have had git obey further files meanwhile. Only their times tell of a change.
        let had = std::mem::take(&mut self.known);
        let (known, new) = repositories
            .into_iter()
            .partition(|it| had.contains(&it.top));
        let is_newer = |&(_, _, seconds, nanoseconds): &Stamp| {
            UNIX_EPOCH + Duration::new(seconds.unsigned_abs(), nanoseconds as u32) + CLOCK_TICK
                >= began
        };
        for (path, reader) in self.obeyed(known) {
            let older = |path: &PathBuf| {
                (
                    reader,
                    Vec::from_iter(stamps(path).into_iter().filter(|it| !is_newer(it))),
                )
            };
            self.before.entry(path).or_insert_with_key(older);
        }
        for (path, reader) in self.obeyed(new) {
            self.before.entry(path).or_insert((reader, Vec::new()));
        }
        let mut reported = BTreeSet::new();
        for (path, (reader, before)) in &self.before {
            let now = stamps(path);
            if now == *before
                || now.is_empty()
                || is_harmless(path)
                || is_disarmed(path, before.is_empty())
                || notes
                    .iter()
                    .any(|note| note.contains(&format!("{} is set aside", path.display())))
                || path.ancestors().any(|above| reported.contains(above))
            {
                continue;
            }
            reported.insert(path.as_path());
            let what = if before.is_empty() && !path.is_dir() {
                "is new"
            } else {
                "has changed"
            };
            let effect = match reader {
                Reader::Git => "git on the host will obey it; check it before you run git there",
                Reader::Shell => {
                    "mise or direnv on the host may obey it in every folder beneath; check it first"
                }
            };
            notes.push(format!("{} {what}, and {effect}", path.display()));
        }
        if notes.len() > MAX_NOTES {
            let more = notes.split_off(MAX_NOTES).len();
            notes.push(format!(
                "{more} more files that the host obeys are new or have changed; what was set aside has `.set-aside-` in its name"
            ));
        }
        notes
    }

    /// Whether the run can change what `path` leads to.
    fn is_writable(&self, path: &Path) -> bool {
        // The planner has just found that the path of a mount holds no links.
        let mounted = self
            .plan
            .covering(path)
            .filter(|mount| mount.kind.access().is_some());
        let folder = mounted
            .and_then(|mount| mount.path.parent())
            .unwrap_or(Path::new("/"));
        let Resolved { path, links, .. } = Resolved::near(folder, path);
        let mut places = links.iter().map(|(link, _)| link).chain([&path]);
        places.any(|place| self.plan.access(place) == Some(Access::Write))
    }
}

/// Whether all that is left at `path` is harmless or the user's. A config that was there before is
/// still reported, since it can send the user's next push elsewhere.
fn is_disarmed(path: &Path, is_new: bool) -> bool {
    let is_in_git_folder = !path.is_symlink() && path.with_file_name("HEAD").exists();
    match path.file_name().and_then(|name| name.to_str()) {
        Some("hooks") => is_in_git_folder,
        Some("config" | "config.worktree" | "commondir") => is_in_git_folder && is_new,
        Some(".git") => is_new,
        _ => false,
    }
}

/// Those of the files at `path` or beneath it, and of what the links among them lead to.
fn stamps(path: &Path) -> Vec<Stamp> {
    let beneath = host::files_beneath(path).take(MAX_FILES_IN_A_FOLDER);
    let beneath = beneath.filter(|file| !file.as_os_str().as_bytes().ends_with(b".sample"));
    let mut stamps = Vec::new();
    for file in [path.to_owned()].into_iter().chain(beneath) {
        host::depend_on_content(&file);
        let entry = host::entry(&file).ok();
        let link = entry.as_ref().filter(|entry| entry.is_symlink());
        let target = link.and_then(|_| host::target(&file).ok());
        let both = entry.into_iter().chain(target).filter(|it| !it.is_dir());
        stamps.extend(both.map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec())));
    }
    stamps
}
