//! What `hide` and `protect` cover.
//!
//! The answer must not depend on who asks. So `$roots` stands for all the server's roots, and
//! `$workspace` for every **project** in them as well as for the call's workspace. A project is a
//! root, a folder directly beneath a root that is no repository, or a git work tree.

pub mod flagged;
pub mod later;

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use globset::Glob;
use nix::unistd::{AccessFlags, access};
use walkdir::{DirEntry, WalkDir};

use super::context::PlanContext;
use super::guards::flagged::environment_files;
use crate::api::{Context, Result};
use crate::config::{Anchor, Pattern};
use crate::paths::Resolved;
use crate::watch::{Found, Query};

/// One path that a rule covers.
#[derive(Clone, Debug)]
pub struct Guard {
    pub target: Resolved,
    pub rule: Rule,
}

#[derive(Clone, Debug)]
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
}

#[derive(Clone, Debug, Default)]
pub struct Guards {
    pub all: Vec<Guard>,
    /// The entries that make a covered path's folder a project. A run must not be able to move
    /// them.
    pub pinned: BTreeSet<PathBuf>,
    /// The roots that lie in no repository.
    pub plain_roots: Vec<PathBuf>,
    /// Those of them for which it would change what is covered if a run made them one.
    pub must_stay_plain: Vec<PathBuf>,
}

struct Search<'a> {
    context: &'a PlanContext,
    /// Whether the run sees a folder or anything in it.
    is_in_view: &'a dyn Fn(&Path) -> bool,
    roots: Vec<PathBuf>,
    projects: BTreeSet<PathBuf>,
    work_trees: BTreeSet<PathBuf>,
    /// For each root that needs no walk: every `.git`, and whatever a glob could match.
    indexed: BTreeMap<PathBuf, BTreeMap<PathBuf, Found>>,
    guards: Guards,
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hide(pattern) => write!(f, "hide = [\"{pattern}\"]"),
            Self::Protect(pattern) => write!(f, "protect = [\"{pattern}\"]"),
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
        let mut search = Search {
            context,
            is_in_view,
            roots: context.guarded_roots(),
            projects: BTreeSet::from([context.workspace.path.clone()]),
            work_trees: BTreeSet::new(),
            indexed: BTreeMap::new(),
            guards: Self::default(),
        };
        let files = &context.profile.files;
        let names_projects = files
            .hide
            .iter()
            .chain(&files.protect)
            .any(|rule| rule.start.anchor == Anchor::Workspace);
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
        match self.index_of(root) {
            Some(found) => {
                self.add_indexed_projects(root, &found);
                self.indexed.insert(root.to_owned(), found);
                self.walk_for_projects(root, is_plain, 1)
            }
            None => self.walk_for_projects(root, is_plain, usize::MAX),
        }
    }

    fn index_of(&self, root: &Path) -> Option<BTreeMap<PathBuf, Found>> {
        // Of any other, a walk leaves parts out.
        if !self.context.is_in_a_root(root) || self.context.account().home.path.starts_with(root) {
            return None;
        }
        let files = &self.context.profile.files;
        let names = files
            .hide
            .iter()
            .chain(&files.protect)
            .filter_map(Pattern::last_name);
        self.context.settings.indexes.find(&Query {
            top: root.to_owned(),
            names: names.chain(Glob::new(".git")).collect(),
        })
    }

    fn add_indexed_projects(&mut self, root: &Path, found: &BTreeMap<PathBuf, Found>) {
        for (path, found) in found {
            let Some(top) = path.parent() else { continue };
            if top
                .strip_prefix(root)
                .is_ok_and(|inner| inner.iter().any(|name| name == ".git"))
            {
                continue;
            }
            if path.ends_with(".git") {
                self.projects.insert(top.to_owned());
                self.work_trees.insert(top.to_owned());
            } else if *found == Found::Closed {
                self.add_unsearchable(path);
            }
        }
    }

    /// What an index has beneath `start`. `None` if a walk from there could find more.
    fn indexed_beneath(&self, start: &Path) -> Option<Vec<(PathBuf, Found)>> {
        let found = start.ancestors().find_map(|root| self.indexed.get(root))?;
        let is_closed = start
            .ancestors()
            .any(|above| found.get(above) == Some(&Found::Closed));
        let resolved = Resolved::new(start);
        if is_closed || !resolved.links.is_empty() || resolved.path != start {
            return None;
        }
        let within = found
            .range(start.to_owned()..)
            .take_while(|(path, _)| path.starts_with(start));
        Some(
            within
                .filter(|(path, _)| *path != start)
                .map(|(path, found)| (path.clone(), *found))
                .collect(),
        )
    }

    fn walk_for_projects(&mut self, root: &Path, is_plain: bool, depth: usize) -> io::Result<()> {
        let mut walk = WalkDir::new(root).min_depth(1).max_depth(depth).into_iter();
        while let Some(entry) = walk.next() {
            let Some(entry) = self.unless_failed(entry)? else {
                continue;
            };
            let is_folder = entry.file_type().is_dir();
            // Whatever kind of file it is: a run can empty a git folder, but can't take the name
            // away.
            let is_git = entry.file_name() == ".git";
            if is_git && let Some(top) = entry.path().parent() {
                self.projects.insert(top.to_owned());
                self.work_trees.insert(top.to_owned());
            }
            if is_folder && (is_git || !self.matters(entry.path())) {
                walk.skip_current_dir();
            } else if is_plain
                && entry.depth() == 1
                && (is_folder || (entry.path_is_symlink() && self.leads_into_a_root(entry.path())))
            {
                self.projects.insert(entry.into_path());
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
            Anchor::Workspace => self
                .projects
                .iter()
                .map(|project| project.join(&spec.rest))
                .collect(),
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
        let mut matched = BTreeSet::new();
        let has_name = !self.indexed.is_empty() && pattern.last_name().is_some();
        for start in &all {
            if seen.contains(*start) {
                continue;
            }
            if let Some(indexed) = has_name.then(|| self.indexed_beneath(start)).flatten() {
                for (path, found) in indexed {
                    let rest = path.strip_prefix(start).unwrap_or(&path);
                    if found == Found::Closed && rest.iter().count() < depth {
                        self.add_unsearchable(&path);
                    }
                    if pattern.matches(rest) && matched.insert(path.clone()) {
                        self.add(&path, rule);
                    }
                }
                continue;
            }
            let mut walk = WalkDir::new(start)
                .min_depth(1)
                .max_depth(depth)
                .into_iter();
            while let Some(entry) = walk.next() {
                let Some(entry) = self.unless_failed(entry)? else {
                    continue;
                };
                let path = entry.path();
                let mut bases = path
                    .ancestors()
                    .skip(1)
                    .take(entry.depth())
                    .filter(|base| all.contains(base));
                if bases.any(|base| {
                    path.strip_prefix(base)
                        .is_ok_and(|rest| pattern.matches(rest))
                }) {
                    self.add(path, rule);
                }
                if !entry.file_type().is_dir() {
                    continue;
                }
                if is_pruned && !self.matters(path) {
                    walk.skip_current_dir();
                } else if depth == usize::MAX && all.contains(path) {
                    seen.insert(entry.into_path());
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, path: &Path, rule: &Rule) {
        let target = Resolved::new(path);
        if target.inode.is_none()
            && target
                .path
                .symlink_metadata()
                .is_err_and(|error| is_refusal(&error))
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
            .find_map(|place| Some((place, place.metadata().ok()?)))
        else {
            return;
        };
        // Its owner can give the permissions back.
        let could_enter = found.uid() == self.context.account().uid.as_raw()
            || access(folder, AccessFlags::X_OK).is_ok();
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

    fn unless_failed(
        &mut self,
        entry: Result<DirEntry, walkdir::Error>,
    ) -> io::Result<Option<DirEntry>> {
        let error = match entry {
            Ok(entry) => return Ok(Some(entry)),
            Err(error) => error,
        };
        match (error.io_error(), error.path()) {
            (Some(cause), Some(path)) if is_refusal(cause) => self.add_unsearchable(path),
            // The run itself would not be short of these, so it could find what this search has
            // missed.
            (Some(cause), _)
                if matches!(
                    cause.raw_os_error(),
                    Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)
                ) =>
            {
                return Err(error.into());
            }
            _ => {}
        }
        Ok(None)
    }
}

fn is_refusal(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}
