//! The folder that a `[projects."DIR"]` table is about, and the work trees that count as that folder.

use std::fmt;
use std::path::{Path, PathBuf};

use super::Account;
use crate::git::{Repository, outermost_repositories};
use crate::paths::Resolved;

#[derive(Debug, PartialEq)]
pub struct ProjectFolder {
    /// As the config has it.
    pub name: String,
    /// As it was when the config was read.
    pub place: Resolved,
}

impl ProjectFolder {
    /// The folder, and its namesake in each linked work tree of its repository. One that has been
    /// moved without git is looked for in `roots`.
    pub fn places(&self, account: &Account, roots: &[PathBuf]) -> Vec<PathBuf> {
        let folder = &self.place.path;
        let mut places = vec![folder.clone()];
        if let Some(repository) = account.repository_holding(folder)
            && repository.own == repository.common
            && let Ok(inner) = folder.strip_prefix(&repository.top)
        {
            let mut others = repository.linked_work_trees();
            if others.iter().any(|top| !repository.is_used_in(top)) {
                let may_enter = |it: &Path| !account.is_dot_path(it);
                let found = roots
                    .iter()
                    .flat_map(|root| outermost_repositories(root, &may_enter));
                let found = found.chain(roots.iter().cloned());
                others.extend(
                    found.filter(|top| *top != repository.top && repository.is_used_in(top)),
                );
                others.sort();
                others.dedup();
            }
            places.extend(
                others
                    .iter()
                    .map(|top| top.join(inner).components().collect()),
            );
        }
        places
    }

    /// Whether `top` lies in it, or is a work tree of a repository that does.
    pub fn holds(&self, top: &Path) -> bool {
        let folder = &self.place.path;
        top.starts_with(folder)
            || Repository::of_work_tree(top).is_some_and(|it| it.common.starts_with(folder))
    }
}

/// The heading of its table.
impl fmt::Display for ProjectFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[projects.{}]", toml::Value::from(self.name.as_str()))
    }
}
