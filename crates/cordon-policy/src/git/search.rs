//! Finds the repositories in and around a folder: in every folder that git does not ignore, and
//! wherever an index names one.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::ignore::Ignores;
use super::index::Index;
use super::repository::Repository;
use crate::host;
use crate::paths::Resolved;

/// Judging a folder takes a look at each above it. One with a longer path is simply searched.
const MAX_JUDGED_BYTES: usize = 1024;

/// A file's inode and time of change.
type Stamp = (u64, i64, i64);

/// Remembers the folders that it has been in, so that it can look again at only those that have
/// changed.
#[derive(Clone, Default)]
pub struct Search {
    found: Vec<Repository>,
    visited: HashMap<PathBuf, Visit>,
    /// For each git folder: its index's stamp, and the places that the index names.
    gitlinks: HashMap<PathBuf, (Option<Stamp>, Vec<PathBuf>)>,
    ignores: Ignores,
}

#[derive(Clone, Copy)]
struct Visit {
    /// The position in `found` of the repository whose ignore files hold there.
    enclosing: Option<usize>,
    stamp: Stamp,
}

impl Search {
    /// Those that hold `folder`, and those in it. It goes only where `may_enter` says.
    pub fn around(&mut self, folder: &Path, may_enter: &dyn Fn(&Path) -> bool) -> &[Repository] {
        let known = self.found.len();
        let above = folder.ancestors().skip(1);
        self.found
            .extend(above.filter_map(Repository::of_work_tree));
        // A repository of dot files above the folder often ignores all that it does not track, so
        // it has no say.
        self.walk(vec![(folder.to_owned(), None)], may_enter);
        self.follow_gitlinks(known, may_enter);
        &self.found[known..]
    }

    /// Every repository that is there now. What is ignored is decided as it was at first.
    pub fn again(&mut self, may_enter: &dyn Fn(&Path) -> bool) -> Vec<Repository> {
        self.ignores.is_frozen = true;
        let has_changed =
            |folder: &PathBuf, visit: &mut Visit| stamp_of(folder) != Some(visit.stamp);
        let changed = self.visited.extract_if(has_changed);
        let mut pending: Vec<_> = changed
            .map(|(folder, visit)| (folder, visit.enclosing))
            .collect();
        // An outer folder first, since it may have become a git folder.
        pending.sort_unstable_by(|one, other| other.cmp(one));
        self.walk(pending, may_enter);
        // A `.git` file can be rewritten without a change to its folder.
        for repository in &mut self.found {
            if let Some(now) = Repository::at(&repository.top) {
                *repository = now;
            }
        }
        self.follow_gitlinks(0, may_enter);
        let mut all = self.found.clone();
        all.sort_unstable_by(|one, other| one.top.cmp(&other.top));
        all.dedup();
        all
    }

    /// Each folder comes with its [`Visit::enclosing`].
    fn walk(
        &mut self,
        mut pending: Vec<(PathBuf, Option<usize>)>,
        may_enter: &dyn Fn(&Path) -> bool,
    ) {
        while let Some((folder, mut enclosing)) = pending.pop() {
            let metadata = host::entry(&folder).ok();
            let Some(metadata) =
                metadata.filter(|found| found.is_dir() && !self.visited.contains_key(&folder))
            else {
                continue;
            };
            let stamp = stamp(&metadata);
            self.visited
                .insert(folder.clone(), Visit { enclosing, stamp });
            // Most file systems count a folder's subfolders in its links, which saves listing its
            // files. Git itself makes no git folder that has none. No event tells of that count.
            let is_leaf = metadata.nlink() == 2 && !host::is_recording();
            let repository = match is_leaf && !self.ignores.is_frozen {
                true => Repository::of_work_tree(&folder),
                false => Repository::at(&folder),
            };
            if let Some(repository) = repository {
                let is_git_folder = repository.common == folder;
                // So that its rules are known for the folders that a run adds.
                self.ignores
                    .matches(&repository, &folder.join(".git"), true);
                enclosing = Some(self.found.len());
                self.found.push(repository);
                if is_git_folder {
                    continue;
                }
            }
            let repository = enclosing.map(|position| &self.found[position]);
            for path in (!is_leaf)
                .then(|| subfolders(&folder))
                .into_iter()
                .flatten()
            {
                let is_passed_over = repository.is_some_and(|repository| {
                    let is_judged = path.as_os_str().len() < MAX_JUDGED_BYTES;
                    repository.common == path
                        || (is_judged && self.ignores.matches(repository, &path, true))
                });
                if !is_passed_over && may_enter(&path) {
                    pending.push((path, enclosing));
                }
            }
        }
    }

    /// Git enters a repository that the index names, ignored or not.
    fn follow_gitlinks(&mut self, first: usize, may_enter: &dyn Fn(&Path) -> bool) {
        let mut position = first;
        while let Some(repository) = self.found.get(position) {
            let stamp = stamp_of(&repository.own.join("index"));
            if self
                .gitlinks
                .get(&repository.own)
                .is_none_or(|(then, _)| *then != stamp)
            {
                self.gitlinks
                    .insert(repository.own.clone(), (stamp, repository.gitlinks()));
            }
            let tops = self.gitlinks[&repository.own]
                .1
                .iter()
                .filter(|top| may_enter(top));
            let tops = tops.filter(|top| Resolved::new(top).links.is_empty());
            let pending = tops.map(|top| (top.clone(), Some(position))).collect();
            self.walk(pending, may_enter);
            position += 1;
        }
    }
}

impl Repository {
    /// The tops of the repositories that its index names.
    pub fn gitlinks(&self) -> Vec<PathBuf> {
        match Index::gitlinks(&self.own) {
            Ok(paths) => paths.iter().map(|path| self.top.join(path)).collect(),
            // Git may be able to read it all the same, so it could name any.
            Err(_) => {
                let mut tops = Vec::new();
                let mut pending = subfolders(&self.top).collect::<Vec<_>>();
                while let Some(folder) = pending.pop() {
                    pending.extend(subfolders(&folder));
                    tops.extend(host::entry(&folder.join(".git")).ok().map(|_| folder));
                }
                tops
            }
        }
    }
}

/// The tops of the repositories beneath `folder` that lie in no other one there.
pub fn outermost_repositories(folder: &Path, may_enter: &dyn Fn(&Path) -> bool) -> Vec<PathBuf> {
    let mut tops = Vec::new();
    let mut pending: Vec<_> = subfolders(folder).collect();
    while let Some(folder) = pending.pop() {
        if !may_enter(&folder) {
            continue;
        }
        match host::entry(&folder.join(".git")).is_ok() || Repository::at(&folder).is_some() {
            true => tops.push(folder),
            false => pending.extend(subfolders(&folder)),
        }
    }
    tops.sort_unstable();
    tops
}

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let all = host::subfolders(folder).into_iter();
    all.filter(|folder| !folder.ends_with(".git"))
}

fn stamp_of(path: &Path) -> Option<Stamp> {
    host::entry(path).ok().as_ref().map(stamp)
}

fn stamp(file: &fs::Metadata) -> Stamp {
    (file.ino(), file.ctime(), file.ctime_nsec())
}
