//! Tells the user's own files from those that a run could have written. Only the former lead to
//! grants.

use std::path::{Path, PathBuf};

use cordon_sandbox::plan::Access;

use super::context::PlanContext;
use crate::config::Anchor;
use crate::paths::Resolved;

/// The roots, and whatever else any profile or flag makes writable.
#[derive(Clone, PartialEq)]
pub struct Writable {
    folders: Vec<PathBuf>,
    home: PathBuf,
}

impl Writable {
    pub fn of(context: &PlanContext) -> Self {
        let profiles = context.settings.profiles.values().chain([&context.profile]);
        let of_projects = context.settings.projects.iter().map(|it| &it.rules);
        let profiles = profiles.map(AsRef::as_ref).chain(of_projects);
        let specs = profiles.flat_map(|profile| &profile.files.write);
        let fixed: Vec<_> = specs
            .filter(|spec| matches!(spec.anchor, Anchor::Top | Anchor::Home))
            .cloned()
            .collect();
        let granted = context
            .grants
            .iter()
            .filter(|(_, access)| *access == Access::Write);
        let mut folders = context.guarded_roots();
        folders.extend(
            context
                .resolve(&fixed)
                .into_iter()
                .map(|folder| folder.path),
        );
        folders.extend(granted.map(|(folder, _)| folder.path.clone()));
        Self {
            folders,
            home: context.account().home.path.clone(),
        }
    }

    /// `path` holds no links.
    pub fn holds(&self, path: &Path) -> bool {
        let is_dot_path = path
            .strip_prefix(&self.home)
            .is_ok_and(|rest| rest.as_os_str().as_encoded_bytes().starts_with(b"."));
        // A grant of the home folder leaves out its dot entries.
        self.folders.iter().any(|folder| {
            path.starts_with(folder) && !(is_dot_path && self.home.starts_with(folder))
        })
    }

    /// Whether a run could have chosen where it leads.
    pub fn holds_a_link_to(&self, target: &Resolved) -> bool {
        target.links.iter().any(|(link, _)| self.holds(link))
    }
}
