//! What a view knows of each path that its runs have touched.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::tree::{Node, is_folder};
use super::{Name, flagged};
use crate::wire::{Change, ChangeKind, Changes, Review};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub workspace: Name,
    /// The folder with the repository's objects and refs, if there is one.
    pub git_folder: Option<Name>,
    pub review: Review,

    /// Set from the start of a run until its changes are in `paths`.
    pub unsealed: Option<Unsealed>,
    /// Whether there is a bundle that no apply has fetched.
    pub unfetched: bool,
    /// How many applies and undos have been completed.
    pub transactions: u64,
    pub paths: BTreeMap<Name, Record>,
}

/// Seconds and nanoseconds since 1970.
pub type Moment = (i64, i64);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Unsealed {
    pub began: Moment,
    pub workspace_inode: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// What the host had when a run first touched the path.
    pub original: Option<Node>,
    /// What the host should have now: `original`, or what was last applied.
    pub host: Option<Node>,
    pub view: Option<Node>,
    pub ignored: bool,
    /// It has been removed or replaced in the view, so runs no longer see what the host has beneath it.
    pub covers: bool,
    /// The host may have changed the path during the run, so `original` may not be what the run saw.
    pub doubtful: bool,
}

impl Record {
    pub fn is_changed(&self) -> bool {
        self.original != self.view
    }

    pub fn is_pending(&self) -> bool {
        self.host != self.view
    }

    pub fn is_applied(&self) -> bool {
        self.host != self.original
    }
}

impl Manifest {
    /// The record at `path`, and those beneath it.
    pub fn within<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Record)> {
        let onwards = self.paths.range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        onwards.map(|(name, record)| (name.0.as_path(), record)).take_while(move |(inner, _)| inner.starts_with(path))
    }

    /// What naming `path` stands for. That includes files that git ignores only if it ignores `path` too.
    pub fn named<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Record)> {
        let with_ignored = self.paths.get(path).is_some_and(|record| record.ignored);
        self.within(path).filter(move |(_, record)| with_ignored || !record.ignored)
    }

    pub fn has_pending(&self) -> bool {
        self.unfetched || self.paths.values().any(|record| record.is_pending() && !record.ignored)
    }

    /// What the runs have changed at or beneath `path`.
    pub fn changes(&self, path: &Path, most: usize) -> Changes {
        let changed = self.named(path).filter(|(_, record)| record.is_changed());
        let ignored = self.within(path).filter(|(_, record)| {
            record.ignored && record.is_changed() && !is_folder(record.view.as_ref().or(record.original.as_ref()))
        });
        let listed = changed.map(|(path, record)| (path, record.original.as_ref(), record.view.as_ref()));
        Changes { ignored_changes: Some(ignored.count()).filter(|count| *count > 0), ..self.list(listed, most) }
    }

    /// Takes each path, in order, with what it was and what it becomes.
    pub fn list<'a>(
        &self,
        steps: impl Iterator<Item = (&'a Path, Option<&'a Node>, Option<&'a Node>)>,
        most: usize,
    ) -> Changes {
        let (mut steps, mut changes) = (steps.peekable(), Vec::new());
        while let Some((path, from, to)) = steps.next() {
            let (kind, folder) = match (from, to) {
                (None, _) => (ChangeKind::Added, is_folder(to)),
                (_, None) => (ChangeKind::Deleted, is_folder(from)),
                _ => (ChangeKind::Modified, is_folder(to)),
            };
            // A folder that comes or goes with its files needs no mention.
            if folder && kind != ChangeKind::Modified && steps.peek().is_some_and(|(next, ..)| next.starts_with(path)) {
                continue;
            }
            changes.push(Change {
                path: Name(if folder { path.join("") } else { path.to_owned() }).to_string(),
                kind,
                runs_on_host: flagged::runs_on_host(path),
                conflict: self.paths.get(path).is_some_and(|record| record.doubtful),
            });
        }
        let more_changes = changes.len().checked_sub(most).filter(|more| *more > 0);
        if more_changes.is_some() {
            // A flood of changes must not push these out of sight.
            changes.sort_by_key(|change| !change.runs_on_host);
            changes.truncate(most);
        }
        Changes { review: self.review, changes, more_changes, ..Changes::default() }
    }
}
