//! What `hide` and `protect` cover.
//!
//! The answer must not depend on who asks. So `$roots` stands for all the server's roots, and
//! `$workspace` for every **project** in them as well as for the call's workspace. A project is a
//! root, a folder directly beneath a root that is no repository, or a git work tree.

pub mod flagged;
pub mod later;

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use globset::Glob;
use rustix::fs::{Access as Permission, access};

use super::context::PlanContext;
use super::guards::flagged::environment_files;
use crate::api::{Context, Result};
use crate::config::{Anchor, Pattern, ProjectFolder};
use crate::git::Repository;
use crate::host::{self, Names};
use crate::paths::Resolved;

/// One path that a rule covers.
#[derive(Clone, Debug, PartialEq)]
pub struct Guard {
    pub target: Resolved,
    pub rule: Rule,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Rule {
    Hide(Pattern),
    Protect(Pattern),
    /// mise or direnv obeys it in every project of a root.
    Environment,
    /// A folder that could not be searched. A run may have taken its permissions away so that a
    /// rule misses it.
    Unsearchable,
    /// A repository beneath a root, in a call that has named no folder.
    UnnamedProject,
    /// One of the user's own settings, by which cordon decides what later runs may read.
    UsersSetting,
    /// A project that demands review, in a call that works elsewhere.
    OnlyUnderReview(Arc<ProjectFolder>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guards {
    pub all: Vec<Guard>,
    /// The entries that make a covered path's folder a project. A run must not be able to move
    /// them.
    pub pinned: BTreeSet<PathBuf>,
    /// The roots that lie in no repository.
    pub plain_roots: Vec<PathBuf>,
    /// Those of them for which it would change what is covered if a run made them one.
    pub must_stay_plain: Vec<PathBuf>,
    /// The config's projects that don't exist, and whose grants the run could gain by making one.
    pub absent_projects: Vec<PathBuf>,
}

struct Search<'a> {
    context: &'a PlanContext,
    /// Whether the run sees a folder or anything in it.
    is_in_view: &'a dyn Fn(&Path) -> bool,
    roots: Vec<PathBuf>,
    projects: BTreeSet<PathBuf>,
    work_trees: BTreeSet<PathBuf>,
    /// `.git`, and whatever a glob could match.
    names: Names,
    guards: Guards,
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hide(pattern) | Self::Protect(pattern) => {
                let key = if matches!(self, Self::Hide(_)) {
                    "hide"
                } else {
                    "protect"
                };
                write!(f, "{key} = [\"{pattern}\"]")?;
                let mut projects = pattern.project.iter();
                projects.try_for_each(|project| write!(f, " under {project}"))
            }
            Self::OnlyUnderReview(project) => write!(f, "review = true under {project}"),
            Self::Environment => f.write_str(
                "mise or direnv on the host obeys it, so it is read-only in every profile",
            ),
            Self::UnnamedProject => f.write_str("a call without `cwd` writes no repository"),
            Self::UsersSetting => f.write_str(
                "it decides what later runs may read, so only a review run can change it",
            ),
            Self::Unsearchable => {
                f.write_str("its folder can't be searched for what the profile hides or protects")
            }
        }
    }
}

impl Guard {
    pub fn hides(&self) -> bool {
        matches!(self.rule, Rule::Hide(_) | Rule::Unsearchable)
    }
}

impl Guards {
    pub fn find(context: &PlanContext, is_in_view: &dyn Fn(&Path) -> bool) -> Result<Self> {
        let files = &context.profile.files;
        let globs = files
            .hide
            .iter()
            .chain(&files.protect)
            .filter(|rule| rule.depth().is_some());
        let names: Option<_> = globs
            .map(Pattern::last_name)
            .chain([Glob::new(".git").ok()])
            .collect();
        let mut search = Search {
            context,
            is_in_view,
            roots: context.guarded_roots(),
            projects: context.workspaces().map(|it| it.path.clone()).collect(),
            work_trees: BTreeSet::new(),
            names: names.map_or(Names::All, Names::matching),
            guards: Self::default(),
        };
        let names_projects = files
            .hide
            .iter()
            .chain(&files.protect)
            .any(|rule| rule.start.anchor == Anchor::Workspace && rule.project.is_none());
        // A sandbox that holds no project's files has nothing to lose.
        let sees_roots = search.roots.iter().any(|root| is_in_view(root));
        for root in search.roots.clone().iter().filter(|_| sees_roots) {
            search
                .add_root(root, names_projects)
                .cannot(format_args!("search {} for projects", root.display()))?;
        }
        let rules = files
            .protect
            .iter()
            .map(|pattern| (pattern, Rule::Protect(pattern.clone())));
        for (pattern, rule) in rules.chain(
            files
                .hide
                .iter()
                .map(|pattern| (pattern, Rule::Hide(pattern.clone()))),
        ) {
            search
                .add_matches(pattern, &rule)
                .cannot(format_args!("search for {pattern}"))?;
        }
        Ok(search.guards)
    }

    /// The guard that covers `path`, which holds no links. One that hides comes first.
    pub fn covering(&self, path: &Path) -> Option<&Guard> {
        self.all
            .iter()
            .filter(|guard| path.starts_with(&guard.target.path))
            .max_by_key(|guard| guard.hides())
    }
}

impl Search<'_> {
    fn add_root(&mut self, root: &Path, with_projects: bool) -> io::Result<()> {
        let is_plain = self.context.account().is_plain_root(root);
        if is_plain {
            // In a part of a repository, such files are that project's own.
            let is_part_of_repository = root
                .parent()
                .is_some_and(|above| self.context.account().repository_holding(above).is_some());
            let files = if (self.is_in_view)(root) && !is_part_of_repository {
                environment_files(root)
            } else {
                Vec::new()
            };
            self.guards
                .plain_roots
                .extend((!is_part_of_repository).then(|| root.to_owned()));
            if with_projects || !files.is_empty() {
                self.guards.must_stay_plain.push(root.to_owned());
            }
            for file in files {
                self.add(&file, &Rule::Environment);
            }
        }
        if !with_projects {
            return Ok(());
        }

        self.projects.insert(root.to_owned());
        for entry in is_plain.then(|| host::entries(root)).into_iter().flatten() {
            let is_project = match host::is_link(&entry) {
                true => self.leads_into_a_root(&entry),
                false => {
                    host::is_folder(&entry) && !entry.ends_with(".git") && self.matters(&entry)
                }
            };
            self.projects.extend(is_project.then_some(entry));
        }
        let work_trees = self.work_trees_in(root)?;
        self.projects.extend(work_trees);
        Ok(())
    }

    fn work_trees_in(&mut self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        self.walk(folder, usize::MAX, |this, path, is_folder| {
            // Whatever kind of file it is: a run can empty a git folder, but can't take the name
            // away.
            let top = path.parent().filter(|_| path.ends_with(".git"));
            found.extend(top.map(Path::to_owned));
            this.work_trees.extend(top.map(Path::to_owned));
            is_folder && top.is_none() && this.matters(path)
        })?;
        Ok(found)
    }

    /// What `$workspace` stands for in a rule of `project`.
    fn tops_of(&mut self, project: &ProjectFolder) -> io::Result<BTreeSet<PathBuf>> {
        let mut tops = BTreeSet::new();
        for place in project.places(self.context.account(), &self.roots) {
            for top in self.work_trees_in(&place)? {
                let main = Repository::of_work_tree(&top).filter(|it| it.own == it.common);
                tops.extend(main.iter().flat_map(Repository::linked_work_trees));
                tops.insert(top);
            }
            tops.insert(place);
        }
        let own = self.context.workspaces().map(|it| it.path.clone());
        tops.extend(own.filter(|top| project.holds(top)));
        Ok(tops)
    }

    /// Shows `visit` the folders beneath `top`, and the files that a rule could match, down to
    /// `depth`. It is told which are folders, and says whether to enter.
    fn walk(
        &mut self,
        top: &Path,
        depth: usize,
        mut visit: impl FnMut(&mut Self, &Path, bool) -> bool,
    ) -> io::Result<()> {
        let mut pending = vec![(top.to_owned(), depth)];
        while let Some((folder, depth)) = pending.pop() {
            let entries = match host::list(&folder, &self.names) {
                Ok(entries) => entries,
                Err(error) => {
                    self.pass_over(&folder, error)?;
                    continue;
                }
            };
            for (name, kind) in entries.iter() {
                let path = folder.join(name);
                if visit(self, &path, kind.is_dir()) && depth > 1 {
                    pending.push((path, depth - 1));
                }
            }
        }
        Ok(())
    }

    fn leads_into_a_root(&self, link: &Path) -> bool {
        let target = Resolved::new(link);
        target.is_folder() && self.context.is_in_a_root(&target.path)
    }

    /// A folder that the run can't see matters too if the server offers it: a link in it can lead
    /// into view.
    fn matters(&self, folder: &Path) -> bool {
        let mut roots = self.context.settings.roots.iter();
        self.context.is_in_a_root(folder)
            || roots.any(|root| root.path.starts_with(folder))
            || (self.is_in_view)(folder)
    }

    fn add_matches(&mut self, pattern: &Pattern, rule: &Rule) -> io::Result<()> {
        let spec = &pattern.start;
        let starts: Vec<_> = match spec.anchor {
            Anchor::Workspace => {
                let own = pattern.project.as_ref().map(|it| self.tops_of(it));
                let own = own.transpose()?;
                let tops = own.as_ref().unwrap_or(&self.projects);
                tops.iter().map(|top| top.join(&spec.rest)).collect()
            }
            Anchor::Roots => self
                .roots
                .iter()
                .map(|root| root.join(&spec.rest))
                .collect(),
            Anchor::Top | Anchor::Home => self.context.expand(spec),
        };
        let Some(depth) = pattern.depth() else {
            starts.iter().for_each(|path| self.add(path, rule));
            return Ok(());
        };

        let is_pruned = matches!(spec.anchor, Anchor::Workspace | Anchor::Roots);
        let all: BTreeSet<_> = starts.iter().map(PathBuf::as_path).collect();
        // Projects lie within each other, and one walk without a limit serves all that it comes by.
        let mut seen = BTreeSet::new();
        for start in &all {
            if seen.contains(*start) {
                continue;
            }
            self.walk(start, depth, |this, path, is_folder| {
                let above = path.ancestors().skip(1);
                let mut bases = above
                    .take_while(|base| base.starts_with(start))
                    .filter(|base| all.contains(base));
                let matches = |base| {
                    path.strip_prefix(base)
                        .is_ok_and(|rest| pattern.matches(rest))
                };
                if path.file_name().is_some_and(|name| this.names.has(name)) && bases.any(matches) {
                    this.add(path, rule);
                }
                let is_entered = is_folder && (!is_pruned || this.matters(path));
                if is_entered && depth == usize::MAX && all.contains(path) {
                    seen.insert(path.to_owned());
                }
                is_entered
            })?;
        }
        Ok(())
    }

    fn add(&mut self, path: &Path, rule: &Rule) {
        let target = Resolved::new(path);
        if target.inode.is_none()
            && host::entry(&target.path).is_err_and(|error| is_refusal(&error))
        {
            return self.add_unsearchable(&target.path);
        }
        // A link that a run has planted, such as `.env -> /`, must not take its own project away
        // from everyone.
        if target.links.last().is_some_and(|(link, _)| {
            self.context.is_in_a_root(link) && link.starts_with(&target.path)
        }) {
            return;
        }
        if target.inode.is_some() {
            let work_trees = path
                .ancestors()
                .filter(|folder| self.work_trees.contains(*folder));
            self.guards
                .pinned
                .extend(work_trees.map(|top| top.join(".git")));
        }
        self.guards.all.push(Guard {
            target,
            rule: rule.clone(),
        });
    }

    /// `path` is, or lies in, a folder that this user may not list or enter.
    fn add_unsearchable(&mut self, path: &Path) {
        let Some((folder, found)) = path
            .ancestors()
            .find_map(|place| Some((place, host::target(place).ok()?)))
        else {
            return;
        };
        // Its owner can give the permissions back.
        let could_enter = found.uid() == self.context.account().uid.as_raw()
            || access(folder, Permission::EXEC_OK).is_ok();
        let target = Resolved::new(folder);
        if could_enter
            && self
                .guards
                .all
                .last()
                .is_none_or(|last| last.target != target)
        {
            self.guards.all.push(Guard {
                target,
                rule: Rule::Unsearchable,
            });
        }
    }

    /// `folder` can't be listed.
    fn pass_over(&mut self, folder: &Path, error: io::Error) -> io::Result<()> {
        if is_refusal(&error) {
            self.add_unsearchable(folder);
        }
        match error.raw_os_error() {
            // The run itself would not be short of these, so it could find what this search has
            // missed.
            Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => Err(error),
            _ => Ok(()),
        }
    }
}

fn is_refusal(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}
