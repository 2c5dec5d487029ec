//! What `hide` and `protect` say of a path that appears while a run goes on.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Guard, Rule};
use crate::config::{Anchor, Pattern};
use crate::host;
use crate::paths::Resolved;
use crate::planner::context::PlanContext;

/// Judges one path at a time, as [`Guards::find`](crate::planner::Guards::find) judges a whole tree.
pub struct LaterMatches {
    context: Arc<PlanContext>,
    roots: Vec<PathBuf>,
}

impl LaterMatches {
    pub fn new(context: &Arc<PlanContext>) -> Self {
        Self {
            context: Arc::clone(context),
            roots: context.guarded_roots(),
        }
    }

    /// The trees in which a rule can come to match a path that the plan does not know.
    pub fn trees(&self) -> Vec<PathBuf> {
        let files = &self.context.profile.files;
        let trees_of = |pattern: &Pattern| match (pattern.start.anchor, pattern.depth()) {
            (Anchor::Workspace, _) if let Some(project) = &pattern.project => {
                let own = self.context.workspaces().map(|it| it.path.clone());
                let places = project.places(self.context.account(), &self.roots);
                own.filter(|top| project.holds(top)).chain(places).collect()
            }
            (Anchor::Workspace, _) | (Anchor::Roots, Some(_)) => self.roots.clone(),
            (_, Some(_)) => self.context.expand(&pattern.start),
            (_, None) => Vec::new(),
        };
        let mut trees: Vec<_> = files
            .hide
            .iter()
            .chain(&files.protect)
            .flat_map(trees_of)
            .collect();
        trees.sort();
        trees.dedup_by(|inner, outer| inner.starts_with(outer));
        trees
    }

    /// `path` holds no links, but may be one.
    pub fn guard_for(&self, path: &Path) -> Option<Guard> {
        let rule = self.rule_for(path)?;
        let target = Resolved::new(path);
        // A link such as `.env -> /` must not take its own project away.
        (target.links.is_empty() || !path.starts_with(&target.path))
            .then_some(Guard { target, rule })
    }

    /// The same for a path in a view, whatever the host has there.
    pub fn guard_at(&self, path: PathBuf) -> Option<Guard> {
        let rule = self.rule_for(&path)?;
        let target = Resolved {
            path,
            links: Vec::new(),
            inode: None,
        };
        Some(Guard { target, rule })
    }

    /// Those of `rules` that can match something in `folder`.
    pub fn reaching(&self, rules: &[Pattern], folder: &Path) -> Vec<Pattern> {
        let meets = |start: &PathBuf| start.starts_with(folder) || folder.starts_with(start);
        let can_match = |pattern: &&Pattern| match pattern.start.anchor {
            Anchor::Workspace | Anchor::Roots => true,
            Anchor::Top | Anchor::Home => self.context.expand(&pattern.start).iter().any(meets),
        };
        rules.iter().filter(can_match).cloned().collect()
    }

    fn rule_for(&self, path: &Path) -> Option<Rule> {
        let files = &self.context.profile.files;
        let find =
            |patterns: &[Pattern]| patterns.iter().find(|it| self.matches(it, path)).cloned();
        find(&files.hide)
            .map(Rule::Hide)
            .or_else(|| find(&files.protect).map(Rule::Protect))
    }

    pub fn matches(&self, pattern: &Pattern, path: &Path) -> bool {
        let fits = |start: &Path| {
            path.strip_prefix(start)
                .is_ok_and(|rest| match pattern.depth() {
                    Some(_) => !rest.as_os_str().is_empty() && pattern.matches(rest),
                    None => rest.as_os_str().is_empty(),
                })
        };
        let fits_at = |anchor: &Path| fits(&anchor.join(&pattern.start.rest));
        match pattern.start.anchor {
            Anchor::Workspace => path
                .ancestors()
                .any(|above| fits_at(above) && self.is_workspace_for(pattern, above)),
            Anchor::Roots => self.roots.iter().any(|root| fits_at(root)),
            Anchor::Top | Anchor::Home => self
                .context
                .expand(&pattern.start)
                .iter()
                .any(|start| fits(start)),
        }
    }

    fn is_workspace_for(&self, pattern: &Pattern, folder: &Path) -> bool {
        let Some(project) = &pattern.project else {
            return self.is_project(folder);
        };
        project
            .places(self.context.account(), &self.roots)
            .iter()
            .any(|it| it == folder)
            || (project.holds(folder) && self.is_project(folder))
    }

    fn is_project(&self, folder: &Path) -> bool {
        let is_root = |folder: &&Path| self.roots.iter().any(|root| root == folder);
        let is_work_tree = || host::entry(&folder.join(".git")).is_ok();
        self.context.workspaces().any(|it| it.path == folder)
            || is_root(&folder)
            || folder
                .parent()
                .filter(is_root)
                .is_some_and(|root| self.context.account().is_plain_root(root))
            || (self.roots.iter().any(|root| folder.starts_with(root)) && is_work_tree())
    }
}
