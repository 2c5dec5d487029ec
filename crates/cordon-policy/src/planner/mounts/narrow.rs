//! What takes away from the grants: git's own files, `hide` and `protect`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cordon_sandbox::plan::{Access, MountKind};

use super::TreeBuilder;
use crate::api::{Code, Result};
use crate::config::{Anchor, Workspace};
use crate::git::{Repository, UserConfig};
use crate::paths::{Resolved, inode};
use crate::planner::context::{PlanContext, Purpose};
use crate::planner::guards::{Guard, Guards, Rule};

impl TreeBuilder<'_> {
    /// Without this, a run in a hidden folder would fail with a puzzling error.
    pub(super) fn check_start_folder(&self, hidden: &[Resolved]) -> Result<()> {
        let mut workspaces = self.context.workspaces();
        workspaces.try_for_each(|workspace| self.check_folder(workspace, hidden))
    }

    fn check_folder(&self, workspace: &Workspace, hidden: &[Resolved]) -> Result<()> {
        let PlanContext {
            profile, purpose, ..
        } = self.context;
        let is_masked = matches!(
            self.layout.covering(&workspace.cwd),
            Some((_, MountKind::Mask { .. }))
        );
        if is_masked
            || (*purpose == Purpose::Program
                && hidden
                    .iter()
                    .any(|target| workspace.cwd.starts_with(&target.path)))
        {
            let error = format!(
                "{} is hidden from the profile {}",
                workspace.cwd.display(),
                profile.name
            );
            return Err(Code::AccessDenied.because(error));
        }
        Ok(())
    }

    /// Makes what git obeys in a workspace's own git folder read-only, with the files that its
    /// config includes. `HostWatch` sees to the rest.
    pub(super) fn guard_git(&mut self, repository: &Repository) {
        if self.layout.access(&repository.common) != Some(Access::Write) {
            return;
        }
        // Otherwise a run could move the git folder away, and put one of its own in that place.
        self.layout.pin_parents(&repository.common.join("config"));
        self.layout.pin(&repository.top.join(".git"));
        let home = &self.context.account().home.path;
        let configs = repository
            .git_folders()
            .into_iter()
            .map(|folder| folder.join("config"));
        let included = configs.flat_map(|config| UserConfig::files_of(&config, home));
        let paths: BTreeSet<_> = included
            .chain(repository.sensitive_paths())
            .chain(repository.back_pointer())
            .collect();
        for path in paths {
            let target = Resolved::near(&repository.top, &path);
            // A `.git` that is a link leads to the whole git folder, which must stay writable.
            if !repository.common.starts_with(&target.path) {
                target
                    .links
                    .iter()
                    .for_each(|(link, _)| self.layout.pin(link));
                self.layout.protect(&target);
            }
        }
    }

    /// Without `cwd`, the workspace is the whole root, which is seldom what the caller means.
    pub(super) fn unnamed_projects(&self) -> Vec<Guard> {
        let context = self.context;
        if context.has_cwd {
            return Vec::new();
        }
        let write = context.profile.files.write.iter();
        let named =
            context.resolve(write.filter(|spec| matches!(spec.anchor, Anchor::Top | Anchor::Home)));
        let is_writable = |folder: &Path| {
            self.layout.access(folder) == Some(Access::Write) || self.layout.grants_within(folder)
        };
        let mut projects = context.projects(&is_writable);
        // The operator has granted these by name.
        projects.retain(|top| !named.iter().any(|grant| grant.path.starts_with(top)));
        projects.retain(|top| context.also.iter().all(|it| it.path != *top));
        let guard = |path: PathBuf| Guard {
            target: Resolved {
                inode: inode(&path),
                path,
                links: Vec::new(),
            },
            rule: Rule::UnnamedProject,
        };
        projects.into_iter().map(guard).collect()
    }

    /// Keeps each of the config's projects in its place, so that its rules stay with its files.
    pub(super) fn guard_projects(&mut self, guards: &mut Guards) {
        let PlanContext {
            settings,
            standing,
            view,
            ..
        } = self.context;
        for project in settings.projects.iter() {
            let Resolved { path, links, .. } = &project.folder.place;
            links.iter().for_each(|(link, _)| self.layout.pin(link));
            self.layout.pin(path);
            if self.layout.access(path) == Some(Access::Write) && inode(path).is_none() {
                guards.absent_projects.push(path.clone());
            }
        }
        let others = settings.projects.beside(standing);
        for project in others.filter(|it| it.rules.demands_review() && view.is_none()) {
            let places = project
                .folder
                .places(&settings.account, &self.context.guarded_roots());
            guards.all.extend(places.iter().map(|place| Guard {
                target: Resolved::new(place),
                rule: Rule::OnlyUnderReview(project.folder.clone()),
            }));
        }
    }

    /// Applies `hide` and `protect`. Returns a note for each folder that is hidden without a rule.
    pub(super) fn narrow(&mut self, guards: &Guards) -> Vec<String> {
        for path in &guards.pinned {
            self.layout.pin(path);
        }
        for guard in guards
            .all
            .iter()
            .filter(|guard| guard.target.inode.is_some())
        {
            // With a link on the way gone, the next run's rule would no longer lead to the target.
            guard
                .target
                .links
                .iter()
                .for_each(|(link, _)| self.layout.pin(link));
        }
        for guard in guards.all.iter().filter(|guard| !guard.hides()) {
            self.layout.protect(&guard.target);
        }
        // Hiding comes last, since it takes out whatever else was planned beneath.
        let mut notes = Vec::new();
        for guard in guards.all.iter().filter(|guard| guard.hides()) {
            let path = &guard.target.path;
            if matches!(guard.rule, Rule::Unsearchable) && self.layout.access(path).is_some() {
                notes.push(format!(
                    "{} is hidden, since it can't be searched for what the profile hides or \
                     protects; the operator can run `chmod u+rx` on it",
                    path.display()
                ));
            }
            self.layout.hide(&guard.target);
        }
        notes
    }
}
