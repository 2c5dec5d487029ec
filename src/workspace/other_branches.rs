//! Keeps the branches that the user's other work trees are on.
//!
//! Their `HEAD` is read-only in a run. So after `git branch -m` there, it would name no branch, and
//! git would show every file as new.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cordon_policy::git::{Repository, linked_work_tree, read_text};
use cordon_sandbox::plan::{Access, Plan};

use super::snapshot::Tree;

pub struct OtherBranch {
    top: PathBuf,
    repository: Repository,
    name: String,
    commit: String,
}

impl OtherBranch {
    /// Call it before the run starts.
    pub fn all(repository: &Repository, plan: &Plan) -> Vec<Self> {
        let is_writable = |path: &Path| plan.access(path) == Some(Access::Write);
        let folders = std::fs::read_dir(repository.common.join("worktrees"))
            .into_iter()
            .flatten()
            .flatten();
        let of_folder = |own: PathBuf| {
            let top = linked_work_tree(&own).filter(|top| !is_writable(top))?;
            let repository = Repository::with_git_folder(&top, own);
            let name = branch_of(&repository)?;
            let commit = commit_of(&repository, &name)?;
            Some(Self {
                top,
                repository,
                name,
                commit,
            })
        };
        folders
            .filter(|_| is_writable(&repository.common))
            .filter_map(|entry| of_folder(entry.path()))
            .collect()
    }

    /// Makes the branch again if it has gone. Returns a note.
    pub fn restore(&self) -> Option<String> {
        let Self {
            top,
            repository,
            name,
            commit,
        } = self;
        if branch_of(repository).as_ref() != Some(name) || commit_of(repository, name).is_some() {
            return None;
        }
        let write = || {
            let git_folder = Tree::open(&repository.common)?;
            let path = Path::new(name);
            git_folder.make_folders(path.parent().unwrap_or(path))?;
            writeln!(git_folder.create(path)?, "{commit}")
        };
        let outcome = write().map_or_else(
            |error: io::Error| format!("can't be put back ({error}). It was"),
            |()| "is back".into(),
        );
        Some(format!(
            "the run removed or renamed {name}, which the work tree {} is on. That branch {outcome} at {commit}",
            top.display()
        ))
    }
}

fn line_in(path: &Path) -> Option<String> {
    Some(String::from_utf8(read_text(path)?).ok()?.trim().to_owned())
}

fn branch_of(repository: &Repository) -> Option<String> {
    let head = line_in(&repository.own.join("HEAD"))?;
    let name = head.strip_prefix("ref: ")?;
    (name.starts_with("refs/heads/") && !name.contains("..")).then(|| name.into())
}

/// The loose ref comes first, as git packs one before it removes that.
fn commit_of(repository: &Repository, name: &str) -> Option<String> {
    let packed = || {
        let lines = line_in(&repository.common.join("packed-refs"))?;
        lines
            .lines()
            .find_map(|line| Some(line.strip_suffix(name)?.strip_suffix(' ')?.to_owned()))
    };
    let id = line_in(&repository.common.join(name)).or_else(packed)?;
    id.bytes()
        .all(|byte| byte.is_ascii_hexdigit())
        .then_some(id)
}
