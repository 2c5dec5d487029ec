//! The projects that a call works in: its further workspaces, and the rules that it gets from each.

use std::path::PathBuf;

use super::context::{PlanContext, Purpose};
use super::remembered;
use crate::api::{Code, Result};
use crate::config::{AllowScope, HostRule, Profile, Project, Settings, Standing, Workspace};

const MAX_ALSO: usize = 16;

impl PlanContext {
    /// Has the workspace of each of `folders` count as its own too.
    pub fn with_also(mut self, folders: &[PathBuf]) -> Result<Self> {
        for folder in folders {
            let other = remembered::workspace(&self.roots, folder, self.account())?;
            if self.workspaces().all(|known| known.path != other.path) {
                self.workspaces()
                    .try_for_each(|known| require_apart(known, &other))?;
                self.also.push(other);
            }
            if self.also.len() > MAX_ALSO {
                let error = format!("`also` can name {MAX_ALSO} projects at most");
                return Err(Code::TooLarge.because(error));
            }
        }
        self.find_projects();
        Ok(self)
    }

    /// For an MCP server with `profile` beside this run. It gets no more of the workspace than the run.
    pub fn for_mcp_server(&self, profile: &Profile) -> Self {
        let mut profile = profile.clone();
        let (own, runs) = (&mut profile.files, &self.profile.files);
        for (own, runs) in [
            (&mut own.hide, &runs.hide),
            (&mut own.protect, &runs.protect),
        ] {
            let missing = Vec::from_iter(runs.iter().filter(|rule| !own.contains(rule)).cloned());
            own.extend(missing);
        }
        let (roots, workspace) = (self.roots.clone(), self.workspace.clone());
        let mut server = Self {
            also: self.also.clone(),
            has_cwd: self.has_cwd,
            is_mcp_server: true,
            ..Self::in_workspace(
                &self.settings,
                profile.into(),
                roots,
                &self.named_cwd,
                workspace,
            )
        };
        server.find_projects();
        server
    }

    pub fn for_purpose(mut self, purpose: Purpose) -> Self {
        self.purpose = purpose;
        self.find_projects();
        self
    }

    /// Gives it the rules of the projects that it works in now.
    pub(super) fn find_projects(&mut self) {
        let standing = self.standing_under(&self.settings);
        if standing != self.standing {
            self.profile = self.settings.profile_in(&self.chosen_profile, &standing);
            self.standing = standing;
        }
    }

    fn standing_under(&self, settings: &Settings) -> Standing {
        let takes_grants = settings.projects.iter().next().is_some() && self.takes_grants();
        settings
            .projects
            .standing(self.workspaces(), takes_grants, self.account())
    }

    pub(super) fn takes_grants(&self) -> bool {
        let writes = |it: &Workspace| {
            self.chosen_profile
                .writes(&it.path, &self.roots, self.account())
        };
        self.purpose == Purpose::Program && !self.is_mcp_server && self.workspaces().all(writes)
    }

    /// The hosts that a run like this one would get with newer `settings`.
    pub fn hosts_under(&self, settings: &Settings) -> Vec<HostRule> {
        let Ok(profile) = settings.profile(&self.profile.name) else {
            return Vec::new();
        };
        let profile = settings.profile_in(profile, &self.standing_under(settings));
        profile.network.allow.clone()
    }

    pub fn allow_scope(&self) -> AllowScope {
        let is_in_project = self.has_cwd || self.workspace.repository.is_some();
        let has_projects = is_in_project && self.takes_grants();
        let workspaces = self.workspaces().filter(|_| has_projects);
        AllowScope::new(
            &self.profile.name,
            workspaces,
            &self.settings.config,
            self.account(),
        )
    }

    /// A note on each project whose grants the operator would expect here, but which gives none,
    /// and on each whose guards may be meant for this folder.
    pub(super) fn notes_on_projects(&self) -> Vec<String> {
        let projects = self.settings.projects.of(&self.standing);
        let meant = projects.filter(|project| {
            let folder = &project.folder;
            self.takes_grants()
                && project.rules.has_grants()
                && (self.workspace.cwd.starts_with(&folder.place.path)
                    || folder.holds(&self.workspace.path))
        });
        let note = |project: &Project| {
            let doubt = project.doubt(&self.workspace, self.account())?;
            Some(format!(
                "this run lacks the grants of {}, since {doubt}",
                project.folder
            ))
        };
        let is_near = |it: &&Project| {
            let above = it.folder.place.path.parent();
            it.has_guards() && above.is_some_and(|above| self.works_in(above))
        };
        let absent = self
            .settings
            .projects
            .iter()
            .filter(is_near)
            .filter_map(Project::absence);
        let absent =
            absent.map(|it| format!("{it}; if that has moved, the operator must rename the table"));
        meant.filter_map(note).chain(absent).collect()
    }
}

/// Each gets a view and checkpoints of its own, so no file may be part of two.
fn require_apart(ours: &Workspace, theirs: &Workspace) -> Result<()> {
    let folders = |it: &Workspace| {
        Vec::from_iter(
            [&*it.path]
                .into_iter()
                .chain(it.git_folder())
                .map(PathBuf::from),
        )
    };
    let (our_folders, their_folders) = (folders(ours), folders(theirs));
    let overlaps = |our: &PathBuf| {
        their_folders
            .iter()
            .any(|it| it.starts_with(our) || our.starts_with(it))
    };
    if !our_folders.iter().any(overlaps) {
        return Ok(());
    }
    let (cause, fix) =
        match ours.path.starts_with(&theirs.path) || theirs.path.starts_with(&ours.path) {
            true => ("one holds the other", "name only the outer one"),
            false => ("they share a git folder", "work in one of them at a time"),
        };
    let error = format!(
        "{} can't be in one run with {}, since {cause}",
        theirs.path.display(),
        ours.path.display()
    );
    Err(Code::InvalidArgument.because(error).fix(fix))
}
