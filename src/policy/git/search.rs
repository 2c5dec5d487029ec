//! Finds the repositories in and around a folder, quickly enough to do so for every run.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::ignore::Ignores;
use super::repository::Repository;

/// How far below the folder the top of a repository may lie, as in `app/vendor/lib`.
const DEPTH: usize = 3;

/// Those that hold `folder`, and those in it outside ignored folders. It goes only where `may_enter` says.
pub fn repositories_around(folder: &Path, ignores: &mut Ignores, may_enter: &dyn Fn(&Path) -> bool) -> Vec<Repository> {
    let mut found: Vec<_> = folder.ancestors().skip(1).filter_map(Repository::of_work_tree).collect();
    // A repository of dot files above the folder often ignores all that it does not track, so it has no say.
    let mut pending = vec![(folder.to_owned(), 0, None)];
    while let Some((folder, depth, mut enclosing)) = pending.pop() {
        if let Some(repository) = Repository::at(&folder) {
            let is_git_folder = repository.common == folder;
            enclosing = Some(found.len());
            found.push(repository);
            if is_git_folder {
                continue;
            }
        }
        // Most file systems count a folder's subfolders in its links, which saves listing its files.
        if depth == DEPTH || folder.metadata().is_ok_and(|metadata| metadata.nlink() == 2) {
            continue;
        }
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) || entry.file_name() == ".git" {
                continue;
            }
            let path = entry.path();
            let is_passed_over = enclosing
                .map(|position| &found[position])
                .is_some_and(|repository| repository.common == path || ignores.matches(repository, &path, true));
            if !is_passed_over && may_enter(&path) {
                pending.push((path, depth + 1, enclosing));
            }
        }
    }
    found
}
