//! Finds the repositories in and around a folder, quickly enough to do so for every run.

use std::collections::BTreeSet;
use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::ignore::Ignores;
use super::repository::Repository;

/// How far below the folder the top of a repository may lie, as in `app/vendor/lib`.
const DEPTH: usize = 3;

/// Remembers the folders that it has been in, so that it can look again at only those that have
/// changed.
#[derive(Clone, Default)]
pub struct Search {
    found: Vec<Repository>,
    /// The folders that hold those that were searched.
    above: Vec<PathBuf>,
    visited: HashMap<PathBuf, Visit>,
    ignores: Ignores,
}

#[derive(Clone, Copy)]
struct Visit {
    depth: usize,
    /// The position in `found` of the repository whose ignore files hold there.
    enclosing: Option<usize>,
    /// The folder's inode and time of change.
    stamp: (u64, i64, i64),
}

impl Search {
    /// Those that hold `folder`, and those in it outside ignored folders. It goes only where
    /// `may_enter` says.
    pub fn around(&mut self, folder: &Path, may_enter: &dyn Fn(&Path) -> bool) -> &[Repository] {
        let known = self.found.len();
        self.above
            .extend(folder.ancestors().skip(1).map(Path::to_owned));
        self.found.extend(
            folder
                .ancestors()
                .skip(1)
                .filter_map(Repository::of_work_tree),
        );
        // A repository of dot files above the folder often ignores all that it does not track, so
        // it has no say.
        self.visit(folder.to_owned(), 0, None, may_enter);
        &self.found[known..]
    }

    /// The repositories in the folders that have changed since they were searched, and in new
    /// folders.
    pub fn again(&mut self, may_enter: &dyn Fn(&Path) -> bool) -> &[Repository] {
        let known = self.found.len();
        let has_changed = |folder: &PathBuf, visit: &mut Visit| {
            !folder
                .symlink_metadata()
                .is_ok_and(|now| stamp(&now) == visit.stamp)
        };
        let changed: Vec<_> = self.visited.extract_if(has_changed).collect();
        for (folder, visit) in changed {
            self.visit(folder, visit.depth, visit.enclosing, may_enter);
        }
        &self.found[known..]
    }

    /// Adds what its findings depend on: the content of `files`, and the folders in `folders`.
    pub fn add_inputs(&self, files: &mut BTreeSet<PathBuf>, folders: &mut BTreeSet<PathBuf>) {
        files.extend(self.ignores.files().cloned());
        folders.extend(self.visited.keys().cloned());
        folders.extend(self.above.iter().map(|top| top.join(".git")));
        for top in self.visited.keys().chain(&self.above) {
            if let Some(named) = Repository::named_in(top) {
                files.extend([top.join(".git"), named.join("HEAD")]);
            }
        }
        for Repository { common, .. } in &self.found {
            files.insert(common.join("worktrees"));
            folders.insert(common.join("modules"));
            // Down to each submodule's git folder, and from there to its own submodules.
            let leads_on = |entry: &walkdir::DirEntry| {
                entry.file_name() == "modules" || !entry.path().with_file_name("HEAD").exists()
            };
            let walk = WalkDir::new(common.join("modules"))
                .into_iter()
                .filter_entry(|entry| entry.file_type().is_dir() && leads_on(entry));
            folders.extend(walk.flatten().map(walkdir::DirEntry::into_path));
        }
    }

    fn visit(
        &mut self,
        folder: PathBuf,
        depth: usize,
        mut enclosing: Option<usize>,
        may_enter: &dyn Fn(&Path) -> bool,
    ) {
        if self.visited.contains_key(&folder) {
            return;
        }
        let Some(metadata) = folder
            .symlink_metadata()
            .ok()
            .filter(|found| found.is_dir())
        else {
            return;
        };
        self.visited.insert(
            folder.clone(),
            Visit {
                depth,
                enclosing,
                stamp: stamp(&metadata),
            },
        );
        // Most file systems count a folder's subfolders in its links, which saves listing its
        // files.
        let is_leaf = metadata.nlink() == 2;
        if let Some(repository) = if is_leaf {
            Repository::of_work_tree(&folder)
        } else {
            Repository::at(&folder)
        } {
            let is_git_folder = repository.common == folder;
            enclosing = Some(self.found.len());
            self.found.push(repository);
            if is_git_folder {
                return;
            }
        }
        if is_leaf || depth == DEPTH {
            return;
        }
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) || entry.file_name() == ".git" {
                continue;
            }
            let path = entry.path();
            let is_passed_over =
                enclosing
                    .map(|position| &self.found[position])
                    .is_some_and(|repository| {
                        repository.common == path || self.ignores.matches(repository, &path, true)
                    });
            if !is_passed_over && may_enter(&path) {
                self.visit(path, depth + 1, enclosing, may_enter);
            }
        }
    }
}

fn stamp(folder: &fs::Metadata) -> (u64, i64, i64) {
    (folder.ino(), folder.ctime(), folder.ctime_nsec())
}
