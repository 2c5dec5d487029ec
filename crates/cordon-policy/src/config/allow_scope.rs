//! Where a host can be allowed so that a run gets it: for its projects, or in its profile.

use std::fmt::Display;
use std::path::PathBuf;

use serde::Serialize;

use super::Account;
use super::file::Config;
use super::roots::Workspace;
use crate::api::text::printable;
use crate::paths::Resolved;

#[derive(Clone, Debug, Serialize)]
pub struct AllowScope {
    pub profile: String,
    /// Each of them must allow it. Empty if the run gets no project's grants.
    #[serde(serialize_with = "as_texts")]
    pub projects: Vec<PathBuf>,
}

impl AllowScope {
    /// For a run that takes the grants of `workspaces`.
    pub fn new<'a>(
        profile: &str,
        workspaces: impl Iterator<Item = &'a Workspace>,
        config: &Config,
        account: &Account,
    ) -> Self {
        let project = |workspace: &Workspace| {
            let is_root =
                |root: &String| Resolved::new(&config.path(root, account)).path == workspace.path;
            // Its rules would hold for all projects in it.
            let is_parent = workspace.repository.is_none()
                && (account.home.path.starts_with(&workspace.path)
                    || config.roots.iter().any(is_root));
            (!is_parent).then(|| workspace.main_folder().to_owned())
        };
        Self {
            profile: profile.to_owned(),
            projects: workspaces
                .map(project)
                .collect::<Option<_>>()
                .unwrap_or_default(),
        }
    }

    /// The projects, for a sentence.
    pub fn folders(&self) -> String {
        let names = self
            .projects
            .iter()
            .map(|it| printable(&it.to_string_lossy(), false));
        Vec::from_iter(names).join(" and in ")
    }

    /// The commands that allow `host`, the narrower first.
    pub fn commands(&self, host: impl Display) -> String {
        let host = host.to_string();
        let command = |scope: &[&str]| {
            let words = ["cordon", "allow", &host]
                .into_iter()
                .chain(scope.iter().copied());
            shlex::try_join(words).unwrap_or_default()
        };
        let everywhere = command(&["--profile", &self.profile]);
        if self.projects.is_empty() {
            return format!("`{everywhere}`");
        }
        let here = command(&["--project"]);
        format!(
            "`{here}` in {}, or `{everywhere}` for every project",
            self.folders()
        )
    }
}

fn as_texts<S: serde::Serializer>(paths: &[PathBuf], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(paths.iter().map(|path| path.to_string_lossy()))
}
