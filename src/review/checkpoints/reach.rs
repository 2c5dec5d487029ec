//! What a profile lets a checkpoint hold, and an undo change.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_policy::config::file::Config;
use cordon_policy::config::{Pattern, Workspace};
use cordon_policy::paths::Resolved;
use cordon_policy::planner::{self, LaterMatches, PlanContext, Planned, Purpose, Rule};
use cordon_sandbox::plan::Access;

use crate::api::Result;

/// Its paths are absolute.
pub struct Reach {
    pub context: Arc<PlanContext>,
    pub planned: Arc<Planned>,
    /// The one of the context's that it is about.
    pub(super) project: Workspace,
    /// A rule also holds for a path that has come or gone since the plan was made.
    matcher: LaterMatches,
    hide: Vec<Pattern>,
    protect: Vec<Pattern>,
    /// What a rule's links lead to, and cordon's own files.
    pub(super) hidden: BTreeSet<PathBuf>,
    /// The projects that a call in their parent folder can't write.
    pub(super) other_projects: BTreeSet<PathBuf>,
    /// For the operator, who asks about a state and not about a job.
    pub is_whole: bool,
}

impl Reach {
    /// It can block, and so can [`Self::with_plan`].
    pub fn new(context: Arc<PlanContext>) -> Result<Self> {
        let planned = planner::plan(&context)?;
        Ok(Self::with_plan(context, planned))
    }

    pub fn with_plan(context: Arc<PlanContext>, planned: Arc<Planned>) -> Self {
        let project = context.workspace.clone();
        Self::in_project(context, planned, project)
    }

    pub(super) fn in_project(
        context: Arc<PlanContext>,
        planned: Arc<Planned>,
        project: Workspace,
    ) -> Self {
        let workspace = &project.path;
        let matcher = LaterMatches::new(&context);
        let guarded = |has_rule: fn(&Rule) -> bool| {
            let guards = planned
                .guards
                .all
                .iter()
                .filter(move |it| has_rule(&it.rule));
            guards.map(|guard| guard.target.path.clone())
        };
        let own = Config::own_folders(context.account()).map(Path::to_owned);
        let private = context.settings.config.private_files(context.account());
        let private = own.iter().chain(&private).map(|it| Resolved::new(it).path);
        let hidden = guarded(|rule| matches!(rule, Rule::Hide(_))).chain(private);
        let other_projects = match (&context.purpose, &project.repository) {
            (Purpose::WriteFile(_), None) => {
                let find = || context.projects(&|folder| folder.starts_with(workspace));
                cordon_policy::host::record(find).0.into_iter().collect()
            }
            _ => guarded(|rule| *rule == Rule::UnnamedProject).collect(),
        };
        Self {
            hide: matcher.reaching(&context.profile.files.hide, workspace),
            protect: matcher.reaching(&context.profile.files.protect, workspace),
            hidden: hidden.filter(|path| path.starts_with(workspace)).collect(),
            other_projects,
            is_whole: false,
            matcher,
            context,
            planned,
            project,
        }
    }

    pub fn workspace(&self) -> &Path {
        &self.project.path
    }

    pub fn writes_workspace(&self) -> bool {
        let mut mounts = self.planned.plan.mounts.iter();
        self.is_writable(self.workspace())
            || mounts.any(|it| it.path.starts_with(self.workspace()) && self.is_writable(&it.path))
    }

    /// The workspace, and the git folder of a linked work tree.
    pub(super) fn folders(&self) -> Vec<PathBuf> {
        let git_folder = self.project.git_folder();
        let apart =
            git_folder.filter(|it| !it.starts_with(self.workspace()) && self.is_writable(it));
        [self.workspace()]
            .into_iter()
            .chain(apart)
            .map(Path::to_owned)
            .collect()
    }

    pub(super) fn hide_rules(&self) -> Vec<String> {
        self.hide.iter().map(Pattern::to_string).collect()
    }

    /// This and the next judge `path` itself, and not the folders above it.
    pub(super) fn leaves_out(&self, path: &Path) -> bool {
        self.hidden.contains(path)
            || self.other_projects.contains(path)
            || self.matches(&self.hide, path)
    }

    pub(super) fn is_ruled(&self, path: &Path) -> bool {
        self.leaves_out(path) || self.matches(&self.protect, path)
    }

    fn hides(&self, path: &Path) -> bool {
        path.ancestors().any(|place| self.leaves_out(place))
    }

    pub(super) fn is_ruled_at(&self, path: &Path) -> bool {
        path.ancestors().any(|place| self.is_ruled(place))
    }

    pub(super) fn is_guarded(&self, path: &Path) -> bool {
        self.is_ruled_at(path) || self.planned.guards.covering(path).is_some()
    }

    /// Whether a change there is to be shown and taken back.
    pub(super) fn covers(&self, path: &Path) -> bool {
        match self.is_whole {
            true => !self.hides(path),
            false => self.may_change(path),
        }
    }

    /// Whether a run could change it. If not, a change there is someone else's.
    pub(super) fn may_change(&self, path: &Path) -> bool {
        self.is_writable(path) && !self.is_guarded(path)
    }

    fn is_writable(&self, path: &Path) -> bool {
        self.planned.plan.access(path) == Some(Access::Write)
    }

    fn matches(&self, rules: &[Pattern], path: &Path) -> bool {
        rules.iter().any(|rule| self.matcher.matches(rule, path))
    }
}
