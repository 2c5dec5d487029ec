//! Keeps git working in a repository of which the profile hides files.
//!
//! Git must pass over a file that it can't read. For a tracked one, that takes a mark in the index.
//! For any other, it takes a line in `info/exclude`.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::CWD;

use super::layout::Layout;
use super::memo::Memo;
use crate::git::{Ignores, Index, Repository};
use crate::paths::Resolved;
use crate::plan::{Access, MountKind};

/// Hidden files that the supervisor must mark, since the run can write their index and so can't be
/// given a copy.
#[derive(Clone, Debug)]
pub struct TrackedHidden {
    /// The folder that holds the index.
    pub git_folder: PathBuf,
    /// They start at the top of the work tree.
    pub files: Vec<PathBuf>,
}

/// Adds the copies of git's files to `layout`, and to `notes` what can't be done.
pub fn accommodate(
    layout: &mut Layout,
    hidden: &[Resolved],
    workspace: &Path,
    notes: &mut Vec<String>,
) -> Vec<TrackedHidden> {
    let mut by_top: BTreeMap<&Path, Vec<&Resolved>> = BTreeMap::new();
    for target in hidden
        .iter()
        .filter(|target| layout.has_mask_at(&target.path))
    {
        if let Some(top) = target
            .path
            .ancestors()
            .skip(1)
            .find(|folder| folder.join(".git").exists())
        {
            by_top.entry(top).or_default().push(target);
        }
    }
    let mut to_mark = Vec::new();
    for (top, targets) in by_top {
        let Some(repository) = Repository::of_work_tree(top) else {
            continue;
        };
        match accommodate_one(layout, &repository, &targets) {
            Ok(tracked) => to_mark.extend(tracked),
            Err(error) if top.starts_with(workspace) => notes.push(format!(
                "git may fail on the hidden files of {}: {error}",
                top.display()
            )),
            // The run is unlikely to use git there.
            Err(_) => {}
        }
    }
    to_mark
}

fn accommodate_one(
    layout: &mut Layout,
    repository: &Repository,
    hidden: &[&Resolved],
) -> io::Result<Option<TrackedHidden>> {
    let path = repository.own.join("index");
    // A `.git` file can name any folder, but nothing is read or written for a run that it could not
    // reach itself.
    let Some(access) = layout.access(&path) else {
        return Ok(None);
    };
    let inner = |target: &&Resolved| {
        let relative = target.path.strip_prefix(&repository.top);
        relative.unwrap_or(&target.path).to_owned()
    };
    let relative: Vec<_> = hidden.iter().map(inner).collect();
    let tracked_in_each = tracked_in(&path, &relative)?;

    let mut ignores = Ignores::default();
    let mut tracked = Vec::new();
    let mut untracked = Vec::new();
    for ((target, relative), files) in hidden.iter().zip(relative).zip(tracked_in_each) {
        if (files.is_empty() || target.is_folder()) && !ignores.covers(repository, &target.path) {
            untracked.push(relative);
        }
        tracked.extend(files);
    }

    let exclude = Resolved::beneath(&repository.common, Path::new("info/exclude"));
    if !untracked.is_empty() && exclude.links.is_empty() && layout.access(&exclude.path).is_some() {
        match Ignores::exclude_with(repository, &untracked) {
            Some(content) => layout.replace(
                &exclude.path,
                MountKind::File {
                    content,
                    modified: SystemTime::UNIX_EPOCH,
                },
            ),
            None if tracked.is_empty() => {
                return Err(io::Error::other(
                    "it neither ignores them nor has an info/exclude",
                ));
            }
            None => {}
        }
    }

    if tracked.is_empty() {
        return Ok(None);
    }
    if access == Access::Write {
        return Ok(Some(TrackedHidden {
            git_folder: repository.own.clone(),
            files: tracked,
        }));
    }
    let mut index = Index::read(CWD, &path)?;
    if !index.set_skipped(&tracked, true).is_empty() {
        layout.replace(
            &path,
            MountKind::File {
                content: index.to_bytes()?,
                modified: index.metadata.modified()?,
            },
        );
    }
    Ok(None)
}

/// For each of `paths`, the files at and beneath it that `index` tracks.
fn tracked_in(index: &Path, paths: &[PathBuf]) -> io::Result<Vec<Vec<PathBuf>>> {
    type Question = (PathBuf, Vec<PathBuf>);
    // The index of a large repository takes longer to read than a sandbox to start.
    static KNOWN: Memo<Question, Option<Vec<Vec<PathBuf>>>> = Memo::new();

    let look = || match Index::read(CWD, index) {
        Ok(index) => Ok(paths
            .iter()
            .map(|path| index.tracked(path).map(Path::to_owned).collect())
            .collect()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(vec![Vec::new(); paths.len()]),
        Err(error) => Err(error),
    };
    let known = KNOWN.get((index.to_owned(), paths.to_vec()), |inputs| {
        inputs.add(index);
        look().ok()
    });
    Option::clone(&known).map_or_else(look, Ok)
}
