//! How a job's further projects are named in its results: by their paths from its workspace.

use std::path::{Component, Path, PathBuf};

use super::{Changes, Error, Name};

/// The way from a job's workspace to one of its projects, such as `../lib`. It is empty for the
/// workspace itself.
#[derive(Clone, Default)]
pub struct Prefix(pub PathBuf);

impl Prefix {
    pub fn between(workspace: &Path, project: &Path) -> Self {
        let shared = workspace
            .iter()
            .zip(project)
            .take_while(|(a, b)| a == b)
            .count();
        let up = workspace
            .components()
            .skip(shared)
            .map(|_| Component::ParentDir);
        Self(up.chain(project.components().skip(shared)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.as_os_str().is_empty()
    }

    /// What follows it in `path`, which may also be absolute. `project` is where it leads.
    pub fn strip<'a>(&self, path: &'a Path, project: &Path) -> Option<&'a Path> {
        path.strip_prefix(project)
            .or(path.strip_prefix(&self.0))
            .ok()
    }

    pub fn note(&self, text: String) -> String {
        match self.is_empty() {
            true => text,
            false => format!("in {}: {text}", Name(self.0.clone())),
        }
    }

    pub fn error(&self, mut error: Error) -> Error {
        error.message = self.note(error.message);
        error
    }

    /// Adds the changes of its project to `all`, of which no more than `most` stay listed.
    pub fn add_to(&self, all: &mut Changes, mut own: Changes, most: usize) {
        if !self.is_empty() {
            let changes = own.changes.iter_mut();
            let names = changes.flat_map(|it| [&mut it.path].into_iter().chain(&mut it.from));
            for name in names.chain(&mut own.ignored_paths).chain(&mut own.merged) {
                *name = Name(self.0.join(Name::from(name.clone()).0)).to_string();
            }
            own.notes.extend(
                own.reference
                    .iter()
                    .map(|name| format!("the commits are in {name}")),
            );
        }
        let sum = |a: Option<usize>, b: Option<usize>| a.into_iter().chain(b).reduce(|a, b| a + b);
        all.review = all.review.and(own.review);
        all.changes.append(&mut own.changes);
        let excess = all
            .changes
            .len()
            .checked_sub(most)
            .filter(|count| *count > 0);
        if excess.is_some() {
            all.changes.sort_by_key(|change| !change.runs_on_host);
            all.changes.truncate(most);
        }
        all.more_changes = sum(sum(all.more_changes, own.more_changes), excess);
        all.ignored_changes = sum(all.ignored_changes, own.ignored_changes);
        all.ignored_paths.append(&mut own.ignored_paths);
        all.merged.append(&mut own.merged);
        all.reference = all.reference.take().or(own.reference);
        all.checkpoint = all.checkpoint.or(own.checkpoint);
        all.notes
            .extend(own.notes.into_iter().map(|note| self.note(note)));
    }
}
