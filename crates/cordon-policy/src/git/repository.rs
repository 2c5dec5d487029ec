//! Where a repository keeps its parts.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::Uid;

use super::entries::Entry;
use super::read_text;
use crate::host;
use crate::paths::{Resolved, without_dots};

/// What git on the host obeys in a git folder. The last two say where else to look.
pub(super) const OBEYED: [&str; 4] = ["config", "hooks", "config.worktree", "commondir"];
const MAX_SUBMODULE_DEPTH: usize = 6;

/// Its paths hold no links.
#[derive(Clone, Debug, PartialEq)]
pub struct Repository {
    /// The top of the work tree. For a bare repository, the git folder.
    pub top: PathBuf,
    /// The folder that holds objects and refs.
    pub common: PathBuf,
    /// The folder that holds `HEAD` and the index. It differs from `common` in a linked worktree.
    pub own: PathBuf,
}

impl Repository {
    /// The first of `candidates` that is the top of a work tree, and can be trusted as a workspace.
    ///
    /// A submodule is passed over: its git folder lies in its parent's, so the parent is the
    /// workspace.
    pub fn find<'a>(mut candidates: impl Iterator<Item = &'a Path>, user: Uid) -> Option<Self> {
        candidates.find_map(|top| {
            let owner = host::entry(&top.join(".git")).ok()?.uid();
            // Anyone can plant a `.git` in a shared folder such as /tmp.
            if owner != user.as_raw() && owner != host::target(top).ok()?.uid() {
                return None;
            }
            Self::of_work_tree(top)
                .filter(|found| found.is_self_contained() || found.is_linked_worktree())
        })
    }

    /// The repository that git would use in `top`. A run may have made its `.git` point anywhere.
    pub fn of_work_tree(top: &Path) -> Option<Self> {
        let dot_git = Resolved::beneath(top, Path::new(".git"));
        if dot_git.inode?.folder {
            return Some(Self {
                top: top.to_owned(),
                common: dot_git.path.clone(),
                own: dot_git.path,
            });
        }
        let own = read_pointer(&top.join(".git"), b"gitdir: ")
            .filter(|own| host::exists(&own.join("HEAD")))?;
        Some(Self::with_git_folder(top, own))
    }

    pub fn with_git_folder(top: &Path, own: PathBuf) -> Self {
        let worktrees = own.parent().filter(|parent| parent.ends_with("worktrees"));
        Self {
            top: top.to_owned(),
            common: worktrees.and_then(Path::parent).unwrap_or(&own).to_owned(),
            own,
        }
    }

    /// The repository of `folder`, if that is a work tree's top or a git folder.
    pub fn at(folder: &Path) -> Option<Self> {
        let is_git_folder = || {
            let has = |name| host::exists(&folder.join(name));
            has("HEAD") && ((has("objects") && has("refs")) || has("commondir"))
        };
        let bare = || Self {
            top: folder.to_owned(),
            common: folder.to_owned(),
            own: folder.to_owned(),
        };
        Self::of_work_tree(folder).or_else(|| is_git_folder().then(bare))
    }

    /// The git folder that the `.git` in `top` names, as it is written there. No link is followed,
    /// so this tells nothing of the host's other files.
    pub fn named_in(top: &Path) -> Option<PathBuf> {
        let dot_git = top.join(".git");
        let named = host::read_link(&dot_git)
            .ok()
            .or_else(|| read_path(&dot_git, b"gitdir: "))?;
        Some(without_dots(&top.join(named)))
    }

    /// Whether its git folder lies in the work tree, so that it needs no grant of its own.
    fn is_self_contained(&self) -> bool {
        self.own == self.common && self.common != self.top && self.common.starts_with(&self.top)
    }

    /// A run can write the `.git` file, so it counts only if the folder that it names points back.
    pub fn is_linked_worktree(&self) -> bool {
        self.own != self.common
            && !self.own.starts_with(&self.top)
            && read_pointer(&self.own.join("gitdir"), b"") == Some(self.top.join(".git"))
            && host::is_folder(&self.common.join("objects"))
    }

    /// Whether `core.ignoreCase` is set, as in a repository that was made on macOS or Windows.
    pub fn ignores_case(&self) -> bool {
        let entries =
            read_text(&self.common.join("config")).and_then(|text| Entry::parse_all(&text));
        let mut entries = entries.into_iter().flatten();
        let last = entries.rfind(|entry| entry.key.parts() == ("core", "ignorecase"));
        last.is_some_and(|entry| entry.is_true())
    }

    /// In a linked worktree's folder, the file that points back at it.
    pub fn back_pointer(&self) -> Option<PathBuf> {
        (self.own != self.common).then(|| self.own.join("gitdir"))
    }

    /// Whether git in the work tree at `top` would use this repository.
    pub fn is_used_in(&self, top: &Path) -> bool {
        Self::of_work_tree(top).is_some_and(|it| it.common == self.common)
    }

    /// The tops of all its linked work trees.
    pub fn linked_work_trees(&self) -> Vec<PathBuf> {
        let folders = host::entries(&self.common.join("worktrees"));
        folders
            .iter()
            .filter_map(|it| linked_work_tree(it))
            .collect()
    }

    /// Its own git folders and those of its submodules.
    pub fn git_folders(&self) -> Vec<PathBuf> {
        let mut folders = vec![self.common.clone()];
        add_submodules(
            &self.common.join("modules"),
            MAX_SUBMODULE_DEPTH,
            &mut folders,
        );
        if self.own != self.common {
            add_submodules(&self.own.join("modules"), MAX_SUBMODULE_DEPTH, &mut folders);
            folders.push(self.own.clone());
        }
        folders
    }

    /// Those, and the git folders of all its other work trees.
    pub fn all_git_folders(&self) -> BTreeSet<PathBuf> {
        let mut folders = self.git_folders();
        for folder in folders.clone() {
            for other in host::entries(&folder.join("worktrees")) {
                add_submodules(&other.join("modules"), MAX_SUBMODULE_DEPTH, &mut folders);
                folders.push(other);
            }
        }
        folders.into_iter().collect()
    }

    /// The files of git's own, present or not, through which a run could make git on the host run
    /// something.
    pub fn sensitive_paths(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        let dot_git = self.top.join(".git");
        if self.own != dot_git && self.own != self.top {
            paths.push(dot_git);
        }

        paths.extend(
            self.git_folders()
                .iter()
                .flat_map(|folder| OBEYED.map(|name| folder.join(name))),
        );
        paths
    }
}

/// The top of the work tree that a folder in `.git/worktrees` belongs to.
pub fn linked_work_tree(git_folder: &Path) -> Option<PathBuf> {
    git_folder
        .parent()
        .filter(|parent| parent.ends_with("worktrees"))?;
    Some(
        read_pointer(&git_folder.join("gitdir"), b"")?
            .parent()?
            .to_owned(),
    )
}

/// Whether `value`, as the `core.worktree` of `git_folder`, names a folder whose `.git` leads back.
/// With any other, git would check files out over what is not its own.
pub fn is_work_tree_of(git_folder: &Path, value: &[u8]) -> bool {
    let top = Resolved::beneath(git_folder, Path::new(OsStr::from_bytes(value)));
    top.links.is_empty()
        && Repository::of_work_tree(&top.path).is_some_and(|found| found.own == git_folder)
}

/// Reads a file that holds one path, relative to the file's folder.
fn read_pointer(file: &Path, prefix: &[u8]) -> Option<PathBuf> {
    Some(Resolved::new(&file.parent()?.join(read_path(file, prefix)?)).path)
}

fn read_path(file: &Path, prefix: &[u8]) -> Option<PathBuf> {
    let bytes = read_text(file).filter(|bytes| bytes.len() < libc::PATH_MAX as usize)?;
    Some(OsStr::from_bytes(bytes.strip_prefix(prefix)?.trim_ascii_end()).into())
}

fn add_submodules(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) {
    if depth == 0 {
        return;
    }
    for path in host::subfolders(folder) {
        if host::exists(&path.join("HEAD")) {
            add_submodules(&path.join("modules"), depth - 1, found);
            found.push(path);
        } else {
            add_submodules(&path, depth - 1, found);
        }
    }
}
