//! The folder that a `[projects."DIR"]` table is about, and the work trees that count as that folder.

use std::fmt;
use std::path::{Path, PathBuf};

use super::Account;
use crate::git::Repository;
use crate::paths::Resolved;

#[derive(Debug, PartialEq)]
pub struct ProjectFolder {
    /// As the config has it.
    pub name: String,
    /// As it was when the config was read.
    pub place: Resolved,
}

impl ProjectFolder {
    /// The folder, and its namesake in each linked work tree of its repository.
    pub fn places(&self, account: &Account) -> Vec<PathBuf> {
        let folder = &self.place.path;
        let mut places = vec![folder.clone()];
        if let Some(repository) = account.repository_holding(folder)
            && repository.own == repository.common
            && let Ok(inner) = folder.strip_prefix(&repository.top)
        {
            let others = repository.linked_work_trees().into_iter();
            places.extend(others.map(|top| top.join(inner).components().collect()));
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
