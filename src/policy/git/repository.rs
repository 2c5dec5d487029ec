//! What cordon knows of git's layout. It never runs git, which would obey the workspace's config.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::{Account, Resolved};

/// What git on the host obeys in a git folder. The last two say where else to look.
const OBEYED: [&str; 4] = ["config", "hooks", "config.worktree", "commondir"];
const MAX_SUBMODULE_DEPTH: usize = 6;

#[derive(Clone, Debug)]
pub struct Repository {
    /// The folder that holds objects and refs. For a linked worktree it lies elsewhere.
    pub common: PathBuf,
    /// A linked worktree's `.git` file and its own folder beneath `common`.
    linked: Option<(PathBuf, PathBuf)>,
}

impl Repository {
    /// The first of `candidates` that is the top of a work tree.
    ///
    /// A submodule is passed over: its git folder lies in its parent's, so the parent is the workspace.
    pub fn find<'a>(mut candidates: impl Iterator<Item = &'a Path>, account: &Account) -> Option<(PathBuf, Self)> {
        candidates.find_map(|top| {
            let dot_git = top.join(".git");
            let metadata = fs::symlink_metadata(&dot_git).ok()?;
            // Anyone can plant a `.git` in a shared folder such as /tmp.
            if metadata.uid() != account.uid.as_raw() && metadata.uid() != top.metadata().ok()?.uid() {
                return None;
            }
            let repository =
                if metadata.is_dir() { Self { common: dot_git, linked: None } } else { Self::linked(dot_git)? };
            Some((top.to_owned(), repository))
        })
    }

    /// A run can write the `.git` file, so it counts only if the folder that it names points back.
    fn linked(dot_git: PathBuf) -> Option<Self> {
        let top = dot_git.parent()?;
        let own = read_pointer(&dot_git, b"gitdir: ")?;
        let common = own.parent().filter(|parent| parent.ends_with("worktrees"))?.parent()?.to_owned();
        let genuine = !own.starts_with(top)
            && read_pointer(&own.join("gitdir"), b"")? == dot_git
            && common.join("objects").is_dir();
        genuine.then_some(Self { common, linked: Some((dot_git, own)) })
    }

    /// The paths, present or not, through which a run could make git on the host run something.
    pub fn sensitive_paths(&self) -> Vec<PathBuf> {
        let mut folders = vec![self.common.clone()];
        add_submodules(&self.common.join("modules"), MAX_SUBMODULE_DEPTH, &mut folders);
        let mut paths = Vec::new();
        if let Some((dot_git, own)) = &self.linked {
            folders.push(own.clone());
            paths.extend([dot_git.clone(), own.join("gitdir")]);
        }
        paths.extend(folders.iter().flat_map(|folder| OBEYED.map(|name| folder.join(name))));
        paths
    }
}

/// Reads a file that holds one path, relative to the file's folder.
fn read_pointer(file: &Path, prefix: &[u8]) -> Option<PathBuf> {
    let mut bytes = Vec::new();
    let opened = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(file).ok()?;
    opened.take(libc::PATH_MAX as u64).read_to_end(&mut bytes).ok()?;
    let path = OsStr::from_bytes(bytes.strip_prefix(prefix)?.trim_ascii_end());
    Some(Resolved::new(&file.parent()?.join(path)).path)
}

fn add_submodules(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        if depth == 0 || !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            continue;
        }
        if path.join("HEAD").exists() {
            add_submodules(&path.join("modules"), depth - 1, found);
            found.push(path);
        } else {
            add_submodules(&path, depth - 1, found);
        }
    }
}

/// The sensitive paths that no mount guards, and how each was at the start.
#[derive(Clone, Debug, Default)]
pub struct GitWatch(Vec<(PathBuf, Vec<Stamp>)>);

/// An inode and the time of its last change.
type Stamp = (u64, i64, i64);

impl GitWatch {
    pub(super) fn add(&mut self, path: PathBuf) {
        self.0.push((path.clone(), stamps(&path)));
    }

    /// Watches the repositories directly in `folder`. They are not mounted read-only, or a run
    /// could neither set one up nor remove it.
    pub(super) fn add_repositories_in(&mut self, folder: &Path) {
        let git_folders = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path().join(".git"));
        for git_folder in git_folders.filter(|git_folder| git_folder.is_dir()) {
            OBEYED.into_iter().for_each(|name| self.add(git_folder.join(name)));
        }
    }

    /// A note for each one that has appeared or changed since.
    pub fn report(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|(path, before)| {
            let now = stamps(path);
            let what = if before.is_empty() { "is new" } else { "has changed" };
            let note = format!(
                "{} {what}, and git on the host will obey it; check it before you run git there",
                path.display()
            );
            (now != *before && !now.is_empty()).then_some(note)
        })
    }
}

/// Those of `path` and, if it is a folder of hooks, of the hooks in it.
fn stamps(path: &Path) -> Vec<Stamp> {
    let Ok(own) = path.symlink_metadata() else { return Vec::new() };
    let entries = own.is_dir().then(|| fs::read_dir(path)).into_iter().flatten().flatten().flatten();
    let hooks =
        entries.filter(|entry| !entry.file_name().as_bytes().ends_with(b".sample")).flat_map(|entry| entry.metadata());
    hooks.chain([own.clone()]).map(|metadata| (metadata.ino(), metadata.ctime(), metadata.ctime_nsec())).collect()
}
