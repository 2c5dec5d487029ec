//! Where each work tree of a repository stands, and which of them are someone else's.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cordon_policy::paths::without_dots;

use super::refs::Refs;
use crate::workspace::snapshot::Stored;

/// While one of these is in its git folder, a work tree is in the middle of something.
const OPERATIONS: [&str; 5] = [
    "MERGE_HEAD",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "rebase-merge",
    "rebase-apply",
];

/// A linked one, by absolute paths.
pub struct WorkTree {
    pub top: PathBuf,
    pub git_folder: PathBuf,
}

#[derive(PartialEq)]
pub struct Position {
    head: Option<Vec<u8>>,
    pub commit: Option<Vec<u8>>,
    operations: Vec<bool>,
}

impl WorkTree {
    /// Those inside the workspace that have come since the job, or have committed or switched
    /// during it. `common` is the repository's git folder in the states.
    pub fn of_others(
        workspace: &Path,
        [before, after, now]: [&Stored<'_>; 3],
        common: &Path,
    ) -> io::Result<Vec<Self>> {
        let mut others = Vec::new();
        for folder in now.children(&common.join("worktrees"))? {
            let is_inside = |top: &PathBuf| top.starts_with(workspace) && top != workspace;
            let Some(top) = top_of(now, &folder)?.filter(is_inside) else {
                continue;
            };
            let [old, new] = [
                Position::read(before, &folder)?,
                Position::read(after, &folder)?,
            ];
            let has_moved = old.commit.is_some()
                && new.commit.is_some()
                && (old.head, old.commit) != (new.head, new.commit);
            if has_moved || !after.has(&folder)? {
                let git_folder = now.folder.join(folder);
                others.push(Self { top, git_folder });
            }
        }
        Ok(others)
    }
}

impl Position {
    pub fn read(state: &Stored<'_>, folder: &Path) -> io::Result<Self> {
        let own = Refs::read(state, folder)?;
        let head = own.values.get(&b"HEAD"[..]).cloned();
        let commit = match own.branch() {
            Some(branch) => Refs::read(state, common_of(folder))?.values.remove(branch),
            None => head.clone(),
        };
        let operations = OPERATIONS.map(|name| state.has(&folder.join(name)));
        Ok(Self {
            head,
            commit,
            operations: operations.into_iter().collect::<io::Result<_>>()?,
        })
    }
}

/// The branch that a work tree is on, or that it is rebasing.
pub fn branch_in_use(state: &Stored<'_>, folder: &Path) -> io::Result<Option<Vec<u8>>> {
    for file in ["rebase-merge/head-name", "rebase-apply/head-name"] {
        if let Some(name) = state.content(&folder.join(file))? {
            return Ok(Some(name.trim_ascii_end().to_vec()));
        }
    }
    Ok(Refs::read(state, folder)?.branch().map(<[u8]>::to_vec))
}

pub fn top_of(state: &Stored<'_>, linked: &Path) -> io::Result<Option<PathBuf>> {
    let top = |text: Vec<u8>| {
        let pointer = OsStr::from_bytes(text.trim_ascii_end());
        let pointer = without_dots(&state.folder.join(linked).join(pointer));
        pointer.parent().map(Path::to_owned)
    };
    Ok(state.content(&linked.join("gitdir"))?.and_then(top))
}

/// The git folder with the objects and the shared refs.
pub fn common_of(folder: &Path) -> &Path {
    let above = folder.parent().filter(|it| it.ends_with("worktrees"));
    above.and_then(Path::parent).unwrap_or(folder)
}
